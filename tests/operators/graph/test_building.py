import pytest
from pydantic import BaseModel

from tokenloom import GraphRouter, LinearRouter, Operator, Pipeline


class Words(BaseModel):
    text: str


class Count(BaseModel):
    count: int


class Echo(Operator):
    def run(self, value):
        return value


class CountWords(Echo):
    input_schema, output_schema = Words, Count


@pytest.mark.parametrize(
    ("route", "message"),
    [
        ({"first": "secnod", "second": "END"}, "unknown node 'secnod'; did you mean 'second'"),
        ({"first": "second"}, "'second' leads nowhere"),
        ({"first": "second", "second": []}, "'second' leads nowhere"),
        ({"first": "END", "second": "END"}, "no path leads from the start 'first' to 'second'"),
        ({"first": "second", "second": "first"}, "no path leads from 'first' to the end"),
        ({"first": "END"}, "no router leads to operator 'second'"),
        ({"first": "SPLIT", "SPLIT": "second", "second": "END"}, "without passing 'JOIN'"),
        ({"first": "second", "second": "JOIN", "JOIN": "END"}, "without passing 'SPLIT'"),
        ({"first": ["SPLIT", "END"], "SPLIT": "END"}, "only one can be taken"),
        (
            {"first": "SPLIT", "SPLIT": "second", "second": "JOIN", "JOIN": "END"},
            "must define expand_inputs",
        ),
    ],
)
def test_a_wrong_route_is_refused(route, message):
    with pytest.raises(ValueError, match=message):
        Pipeline({"first": Echo(), "second": Echo()}, GraphRouter("END", "first", route))


@pytest.mark.parametrize(
    ("ops", "length", "message"),
    [
        ([], 0, "ops is empty"),
        ([Echo(), Echo()], 3, "end_route is 3, but there are 2 operators"),
        ({"a": Echo()}, 1, "use a GraphRouter for a dict"),
        ([Echo], 1, "must be an instance of an Operator"),
        ([Operator()], 1, r"defines no run\(\)"),
        ([CountWords(), CountWords()], 2, "0 gives a Count, but operator 1 takes a Words"),
    ],
)
def test_a_wrong_line_is_refused(ops, length, message):
    with pytest.raises(ValueError, match=message):
        Pipeline(ops, LinearRouter(length))


def test_the_generator_router_is_checked_too():
    with pytest.raises(ValueError, match="generator_router: unknown node 'x'"):
        Pipeline([Echo()], LinearRouter(1), generator_router=GraphRouter(1, 0, {0: "x"}))


def test_deepsparses_managers_are_accepted_with_one_warning(caplog):
    Pipeline([Echo()], LinearRouter(1), middleware_manager=object(), timer_manager=object())
    (warning,) = caplog.messages
    assert warning.endswith("middleware_manager, timer_manager")
    with pytest.raises(ValueError, match="did you mean 'schedulers'"):
        Pipeline([Echo()], LinearRouter(1), scheduler=[])
