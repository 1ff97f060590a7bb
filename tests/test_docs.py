"""The manual says what the code does."""

import re
import subprocess
import sys

import pytest

from scripts.generate_reference import BLOCK, tables, with_tables
from tests.support.docs import readme_blocks
from tests.support.server import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_every_reference_table_is_on_a_page_and_up_to_date():
    current, pages = tables(), {page.name: page.read_text("utf-8") for page in PAGES}
    placed = [block[2] for text in pages.values() for block in BLOCK.finditer(text)]
    assert sorted(placed) == sorted(current)
    for name, text in pages.items():
        assert text == with_tables(text, current), f"{name} is stale; run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    folders = "benchmarks|configs|deploy|deployments|examples|operators|scheduler|scripts|tests"
    assert [
        p for p in re.findall(rf"`((?:{folders})/[\w./]*)`", text) if not (ROOT / p).exists()
    ] == []


def test_the_readmes_python_example_runs():
    [example] = [block for block in readme_blocks("python") if "Pipeline" in block]
    result = subprocess.run([sys.executable, "-c", example], capture_output=True, text=True)
    assert result.stdout.startswith(" Paris"), result.stderr
