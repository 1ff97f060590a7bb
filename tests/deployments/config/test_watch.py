from unittest.mock import Mock

import pytest

from deployments.config.watch import ConfigWatch
from deployments.server.standalone import _deploy_again


def test_a_change_counts_once_and_only_after_the_file_has_stayed_the_same(tmp_path):
    (file := tmp_path / "server.yaml").write_text("first")
    watch = ConfigWatch(file, dict)
    seen = [watch.has_changed()]
    file.unlink()
    seen.append(watch.has_changed())
    for text in ("half", "half and the rest"):
        file.write_text(text)
        seen.append(watch.has_changed())
    seen += [watch.has_changed(), watch.has_changed()]
    assert seen == [False, False, False, False, True, False]


@pytest.mark.parametrize(
    ("before", "after", "is_deployed"),
    [(["a"], None, False), (["a"], [], False), (["a"], ["b"], True), (None, None, True)],
)
def test_a_saved_file_cannot_open_a_server_that_has_keys(
    monkeypatch, tmp_path, caplog, before, after, is_deployed
):
    monkeypatch.setattr("deployments.server.app.build_app", Mock())
    monkeypatch.setattr("ray.serve.run_many", run_many := Mock())
    running, saved = {"api_keys": before}, {"api_keys": after}
    in_force = _deploy_again(ConfigWatch(tmp_path, lambda: saved), running, {})
    assert (in_force is saved, run_many.called) == (is_deployed, is_deployed)
    assert ("has no key left" in caplog.text) != is_deployed
