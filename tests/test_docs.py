"""The manual says what the code does."""

import re
import subprocess
import sys

import pytest
import yaml

from benchmarks.server import ROOT
from deployments.config import EndpointConfig, ServerConfig
from operators.generation.options import GenerationOptions
from operators.generation.settings import GenerationSettings
from operators.validation import parse
from tests.support.docs import readme_blocks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def table(page, heading):
    """Each name in the first column, with the second column."""
    rows = (ROOT / "docs" / page).read_text().partition(f"| {heading} |")[2].partition("\n\n")[0]
    cells = [row.split("|") for row in rows.splitlines()[2:]]
    return {name: row[2].strip() for row in cells for name in re.findall(r"`(\w+)`", row[1])}


@pytest.mark.parametrize(
    ("heading", "schema", "required"),
    [
        ("Server key", ServerConfig, {"endpoints": [{"task": "chat"}]}),
        ("Endpoint key", EndpointConfig, {"task": "chat"}),
        ("Setting", GenerationSettings, {}),
    ],
)
def test_the_configuration_reference_has_every_key_and_its_default(heading, schema, required):
    documented, defaults = table("configuration.md", heading), parse(schema, required)
    assert documented.keys() == schema.model_fields.keys()
    for name, field in schema.model_fields.items():
        if not field.is_required() and field.default not in (None, "", []):
            stated = parse(schema, required | {name: yaml.safe_load(documented[name].strip("`"))})
            assert getattr(stated, name) == getattr(defaults, name), name


def test_every_generation_option_is_listed():
    assert table("generation.md", "Option").keys() == GenerationOptions.model_fields.keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    folders = "benchmarks|configs|deployments|operators|scheduler|tests"
    assert [
        p for p in re.findall(rf"`((?:{folders})/[\w./]*)`", text) if not (ROOT / p).exists()
    ] == []


def test_the_readmes_python_example_runs():
    [example] = readme_blocks("python")
    result = subprocess.run([sys.executable, "-c", example], capture_output=True, text=True)
    assert result.stdout.startswith(" Paris"), result.stderr
