"""Chat sessions in the router core, with a clock and an engine of the test's own."""

from scheduler.messages import History, OpenTurn, Options, Prompt, Request, SequenceId, Update
from scheduler.sessions import SessionLimits, Sessions
from scheduler.stores.sqlite import SqliteStore


class Desk:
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
    desk = Desk()
    for request, ids in {"1": "a", "2": "ab", "3": "b", "4": "c"}.items():
        desk.queue(request, *ids)
    assert list(desk.opened()) == ["1", "4"]
    desk.generate("1", (5,))
    assert desk.opened()["2"].histories == (History((5, 99)), History())
    desk.sessions.close("2")
    assert list(desk.opened()) == ["3"]


def test_a_turn_that_is_not_committed_changes_nothing():
    desk = Desk()
    desk.turn("a")
    desk.queue("cancelled", "a")
    desk.opened()
    desk.generate("cancelled", (7, 7, 7))
    desk.sessions.close("cancelled")
    assert desk.sessions.history("a") == History((1, 99))


def test_an_expired_session_says_so_until_it_is_deleted():
    desk = Desk()
    desk.turn("a")
    desk.now += 61
    for _ in range(2):
        assert "session_lifetime (60 s)" in desk.turn("a").expired[1]
    assert (desk.sessions.summaries(), desk.gone[0]) == ([], "a")
    assert desk.sessions.delete("a")
    assert desk.turn("a").histories == (History(),)


def test_the_least_recently_used_session_makes_room():
    desk = Desk(memory=500)
    for session in "abac":
        desk.turn(session, (1,) * 60)
    assert [summary.id for summary in desk.sessions.summaries()] == ["a", "c"]
    assert "session_memory" in desk.turn("b").expired[1]


def test_a_session_does_not_expire_in_mid_turn_but_can_be_deleted():
    desk = Desk()
    desk.turn("a")
    desk.queue("slow", "a")
    desk.opened()
    desk.now += 1000
    assert desk.sessions.history("a")
    desk.sessions.delete("a")
    desk.generate("slow", (2,))
    desk.sessions.commit("slow")
    assert desk.sessions.history("a") is None
