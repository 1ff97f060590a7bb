"""The scripts in examples/, run as their first lines say."""

import httpx

from benchmarks.scans import Page
from examples import serve_child
from tests.support.docs import run_example
from tests.support.models import SMOL
from tests.support.parrot import save_parrot
from tests.support.server import ROOT
from tests.support.serving import connected


def test_every_example_has_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    names = {path.stem for path in (ROOT / "examples").glob("*.py")} - {"serve_child"}
    assert {name for name in names if f'run_example("{name}"' not in tests} == set()


def test_chat(server):
    _, first, second = run_example("chat", f"{server.url}/v1").split("> ")
    assert "Paris" in first
    assert "Seine" in second


def test_rag(server):
    source, answer = run_example("rag", f"{server.url}/v1").split("\n", 1)
    assert source == "Source: On Sundays, the ferry to Norra leaves at 10:40."
    assert "10:40" in answer


def test_batch_job(tmp_path):
    rows = dict(map(str.split, run_example("batch_job", SMOL, cwd=tmp_path).splitlines()))
    assert list(rows) == ["r1", "r2", "r3"]
    assert set(rows.values()) <= {"positive", "negative"}


def test_scans_to_markdown(tmp_path):
    page = Page("Note", "Opening Hours").prose(["The library opens at nine, and closes at five."])
    page.image.crop((0, 0, 1240, 400)).save(tmp_path / "note.jpg")
    run_example("scans_to_markdown", tmp_path, tmp_path / "out")
    markdown = (tmp_path / "out" / "note.jpg.md").read_text()
    assert markdown.removeprefix("## ").split() == page.text.split()


def test_a_child_of_a_users_application_serves_and_deploys_again(
    server, tmp_path, tmp_path_factory
):
    parrot = save_parrot(tmp_path, {"[why]": ["Because", " it is."]})
    other = save_parrot(tmp_path_factory.mktemp("other"), {"[why]": ["Why", " not?"]})
    with connected(server) as serve, httpx.Client(base_url=f"{server.url}/own", timeout=60) as http:
        serve.run(serve_child.build({"model": str(parrot)}), name="own", route_prefix="/own")
        try:
            asked = {"question": "[why]"}
            assert http.get("answer", params=asked).json() == {"answer": "Because it is."}
            assert http.get("stream", params=asked).text == "Because it is."
            assert http.get("answer", params={"question": "a" * 5000}).status_code == 400
            assert http.get("v1/models").status_code == 404
            serve.run(serve_child.build({"model": str(other)}), name="own", route_prefix="/own")
            assert http.get("answer", params=asked).json() == {"answer": "Why not?"}
        finally:
            serve.delete("own")
