"""Chat sessions in the router core, with a clock and an engine of the test's own."""

from operators.stores.sqlite import SqliteStore
from scheduler.messages import History, OpenTurn, Options, Prompt, Request, SequenceId, Update
from scheduler.sessions import SessionLimits, Sessions


class Harness:
    def __init__(self, memory=10_000):
        self.now, self.gone = 0.0, []
        limits = SessionLimits(lifetime_seconds=60, memory_bytes=memory)
        self.sessions = Sessions(SqliteStore(), limits, self.gone.append, lambda: self.now)

    def queue(self, request, *ids):
        self.sessions.queue("client", OpenTurn(request, ids))

    def opened(self):
        return {answer.request: answer for _, answer in self.sessions.open_turns()}

    def generate(self, request, tokens):
        self.sessions.watch(Request(request, (Prompt(tokens, 0),), 1, Options(1)))
        self.sessions.observe(Update(SequenceId(request, 0, 0), 99, "", "stop"))

    def turn(self, session, tokens=(1,)):
        self.now += 1
        self.queue("turn", session)
        answer = self.opened()["turn"]
        if not answer.expired:
            self.generate("turn", answer.histories[0].tokens + tokens)
            self.sessions.commit("turn")
        self.sessions.close("turn")
        return answer


def test_turns_on_one_session_open_in_order_and_others_do_not_wait():
    harness = Harness()
    for request, ids in {"1": "a", "2": "ab", "3": "b", "4": "c"}.items():
        harness.queue(request, *ids)
    assert list(harness.opened()) == ["1", "4"]
    harness.generate("1", (5,))
    assert harness.opened()["2"].histories == (History((5, 99)), History())
    harness.sessions.close("2")
    assert list(harness.opened()) == ["3"]


def test_a_turn_that_is_not_committed_changes_nothing():
    harness = Harness()
    harness.turn("a")
    harness.queue("cancelled", "a")
    harness.opened()
    harness.generate("cancelled", (7, 7, 7))
    harness.sessions.close("cancelled")
    assert harness.sessions.history("a") == History((1, 99))


def test_an_expired_session_says_so_until_it_is_deleted():
    harness = Harness()
    harness.turn("a")
    harness.now += 61
    for _ in range(2):
        assert "session_lifetime (60 s)" in harness.turn("a").expired[1]
    assert (harness.sessions.summaries(), harness.gone[0]) == ([], "a")
    assert harness.sessions.delete("a")
    assert harness.turn("a").histories == (History(),)


def test_the_least_recently_used_session_makes_room():
    harness = Harness(memory=500)
    for session in "abac":
        harness.turn(session, (1,) * 60)
    assert [summary.id for summary in harness.sessions.summaries()] == ["a", "c"]
    assert "session_memory" in harness.turn("b").expired[1]


def test_a_session_does_not_expire_in_mid_turn_but_can_be_deleted():
    harness = Harness()
    harness.turn("a")
    harness.queue("slow", "a")
    harness.opened()
    harness.now += 1000
    assert harness.sessions.history("a")
    harness.sessions.delete("a")
    harness.generate("slow", (2,))
    harness.sessions.commit("slow")
    assert harness.sessions.history("a") is None
