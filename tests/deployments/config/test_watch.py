from deployments.config.watch import ConfigWatch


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
