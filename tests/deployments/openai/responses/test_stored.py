import asyncio
from unittest.mock import AsyncMock, Mock

import openai
import pytest

from deployments.endpoints.stored_responses import StoredResponses
from deployments.openai.responses.request import check_size
from operators.graph.remote import serving
from operators.interface.errors import FieldError, UnavailableError
from scheduler.router.session_store import StoreError
from scheduler.shares import NO_KEY
from tests.deployments.openai.responses.test_create import ANSWER, TOOLS, user
from tests.support.docs import run_example


def results_of(response):
    calls = [item for item in response.output if item.type == "function_call"]
    return [
        {"type": "function_call_output", "call_id": c.call_id, "output": "[think]"} for c in calls
    ]


def test_an_id_references_and_resent_items_all_give_the_same_conversation(sdk, seen):
    first = sdk.responses.create(input="[calls]", tools=TOOLS, instructions="Only this once.")
    second = sdk.responses.create(
        input=results_of(first), previous_response_id=first.id, tools=TOOLS
    )
    third = sdk.responses.create(input="[answer]", previous_response_id=second.id, tools=TOOLS)
    assert (third.output_text, third.previous_response_id) == (ANSWER, second.id)
    messages = seen().prompts[0].messages
    assert " ".join(m["role"] for m in messages) == "user assistant tool tool assistant user"
    assert messages[-2]["reasoning_content"] == "Two and one."
    assert third.usage.input_tokens_details.cached_tokens > 0

    for form in (lambda item: item, lambda item: {"type": "item_reference", "id": item.id}):
        said = [*map(form, first.output), *results_of(first), *map(form, second.output)]
        sdk.responses.create(input=[user("[calls]"), *said, user("[answer]")], tools=TOOLS)
        assert seen().prompts[0].messages == messages


def test_many_references_to_a_long_item_are_refused_before_all_are_measured():
    with pytest.raises(FieldError, match="takes at least 4000008 bytes"):
        check_size(*["a" * 1_000_000] * 100)


def test_the_example_agent_runs_both_of_its_tools(sdk):
    assert run_example("agent", str(sdk.base_url)).splitlines() == [
        'get_time({"city": "Lisbon"}) -> 14:05',
        'get_temperature({"city": "Lisbon"}) -> 23 degrees Celsius',
        "It is warm there.",
    ]


def test_a_streamed_response_can_be_retrieved_as_soon_as_it_is_complete(sdk):
    stream = sdk.responses.create(input="[think]", tools=TOOLS, metadata={"a": "b"}, stream=True)
    with stream:
        response = next(event.response for event in stream if event.type == "response.completed")
        assert sdk.responses.retrieve(response.id) == response


def test_a_conversation_branches_and_outlives_its_first_response(sdk, seen):
    first = sdk.responses.create(input="[answer]")
    branches = [sdk.responses.create(input=text, previous_response_id=first.id) for text in "ab"]
    sdk.responses.delete(first.id)
    for text, branch in zip("ab", branches, strict=True):
        sdk.responses.create(input="c", previous_response_id=branch.id)
        said = [message["content"] for message in seen().prompts[0].messages]
        assert said == ["[answer]", ANSWER, text, "", "c"]


def test_what_is_deleted_unstored_or_another_keys_is_not_found(sdk):
    kept, deleted, unstored = (
        sdk.responses.create(input="a", store=s) for s in (True, True, False)
    )
    sdk.responses.delete(deleted.id)
    for client, response in ((sdk.copy(api_key="bob"), kept), (sdk, deleted), (sdk, unstored)):
        for call in (client.responses.retrieve, client.responses.delete):
            with pytest.raises(openai.NotFoundError, match=response.id):
                call(response.id)
        with pytest.raises(openai.NotFoundError, match="previous_response_id"):
            client.responses.create(input="a", previous_response_id=response.id)
        with pytest.raises(openai.NotFoundError, match=r"input\.0\.id"):
            client.responses.create(input=[{"id": response.output[0].id}])
    with pytest.raises(openai.NotFoundError):
        sdk.responses.retrieve("resp_of_another_server")
    assert sdk.responses.retrieve(kept.id) == kept


def test_input_items_are_listed_in_pages(sdk):
    first = sdk.responses.create(
        input=[user(text) | {"id": "same"} for text in ("a", "[calls]")], tools=TOOLS
    )
    second = sdk.responses.create(input=results_of(first), previous_response_id=first.id)
    items = list(sdk.responses.input_items.list(second.id, limit=2, order="asc"))
    kinds = ["message"] * 3 + ["function_call"] * 2 + ["function_call_output"] * 2
    assert [item.type for item in items] == kinds
    assert [item.id for item in items[2:5]] == [item.id for item in first.output]
    assert list(sdk.responses.input_items.list(second.id)) == items[::-1]
    with pytest.raises(openai.BadRequestError, match="limit"):
        sdk.responses.input_items.list(second.id, limit=0)


def test_a_response_that_cannot_be_stored_is_not_reported_as_complete(sdk, monkeypatch):
    full = Mock(side_effect=StoreError("the disk is full"))
    monkeypatch.setattr("operators.stores.sqlite.SqliteBackend.put", full)
    with pytest.raises(openai.InternalServerError, match="not be stored: the disk is full"):
        sdk.responses.create(input="[answer]")
    with pytest.raises(openai.APIError, match="set store to false"):
        list(sdk.responses.create(input="[answer]", stream=True))
    assert sdk.responses.create(input="[answer]", store=False).output_text == ANSWER


def test_a_response_goes_to_the_replacement_of_a_lost_router():
    ask = AsyncMock(side_effect=[UnavailableError("the router was lost"), None])
    with serving(NO_KEY):
        asyncio.run(StoredResponses("m", ask, 100).put("id", "{}"))
    assert ask.await_count == 2
