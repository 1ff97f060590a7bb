import pytest

from tests.support.drafts import make_drafts_free


@pytest.fixture
def free_drafts(monkeypatch):
    make_drafts_free(monkeypatch)
