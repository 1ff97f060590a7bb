import pytest


@pytest.fixture(autouse=True)
def drafts_of_three(monkeypatch):
    """A draft model's real length depends on the measured time of steps."""
    target = "operators.generation.engine.draft_model.draft_length"
    monkeypatch.setattr(target, lambda cost, draft_cost, rates, most: min(3, most))
