"""Makes drafts independent of how long this machine's steps happen to take."""

from scheduler.engine.drafting import DraftPrices


def make_drafts_free(monkeypatch, longest=3):
    """Every draft is then checked, and a draft model guesses `longest` tokens in each step."""
    monkeypatch.setattr(DraftPrices, "of_seconds", lambda self, seconds: 0.0)
    monkeypatch.setattr("scheduler.engine.drafting._HANDLING_PRICE", 0.0)
    monkeypatch.setattr("operators.generation.engine.draft_model.LONGEST_DRAFT", longest)
