"""The agents that agent_frameworks.py runs, in the frameworks' own environment."""

import asyncio
import sys

import agents
import pydantic_ai

INDEPENDENT = "Which city does Ada live in, and what is the temperature in Oslo?"
CHAINED = "Look up which city Ada lives in. Then get the temperature in that city."
# For each question: the city whose temperature it needs, and the words of a right answer.
EXPECTED = {INDEPENDENT: ("Oslo", {"Lisbon", "17"}), CHAINED: ("Lisbon", {"23"})}
calls: list[tuple[str, str]] = []


def get_city(person: str) -> str:
    """Get the city that a person lives in."""
    calls.append(("get_city", person))
    return "Lisbon"


def get_temperature(city: str) -> str:
    """Get the current temperature in a city."""
    calls.append(("get_temperature", city))
    degrees = {"Lisbon": 23, "Oslo": 17}.get(city)
    return f"{degrees} degrees Celsius" if degrees else f"There is no city called {city}."


def openai_agent(model: str) -> agents.Agent:
    tools = [agents.function_tool(get_city), agents.function_tool(get_temperature)]
    return agents.Agent(name="Assistant", model=model, tools=tools)


def pydantic_agent(model: str) -> pydantic_ai.Agent:
    return pydantic_ai.Agent(f"openai:{model}", tools=[get_city, get_temperature])


async def openai_agents_whole(model: str, question: str) -> str:
    return (await agents.Runner.run(openai_agent(model), question)).final_output


async def openai_agents_streamed_by_response_id(model: str, question: str) -> str:
    run = agents.Runner.run_streamed(openai_agent(model), question, auto_previous_response_id=True)
    async for _ in run.stream_events():
        pass
    return run.final_output


async def pydantic_ai_whole(model: str, question: str) -> str:
    return (await pydantic_agent(model).run(question)).output


async def pydantic_ai_streamed(model: str, question: str) -> str:
    async def read(_, events) -> None:
        async for _ in events:
            pass

    return (await pydantic_agent(model).run(question, event_stream_handler=read)).output


async def is_right(agent, model: str, question: str) -> bool:
    calls.clear()
    answer, (city, words) = await agent(model, question), EXPECTED[question]
    print(agent.__name__, calls, repr(answer))
    used_both = {("get_city", "Ada"), ("get_temperature", city)} <= set(calls)
    return used_both and all(word in answer for word in words)


async def main(model: str, runs: int) -> None:
    """An error ends it. Whether an answer is right also depends on the model."""
    right = {
        agent.__name__: [
            sum([await is_right(agent, model, question) for _ in range(runs)])
            for question in (INDEPENDENT, CHAINED)
        ]
        for agent in (
            openai_agents_whole,
            openai_agents_streamed_by_response_id,
            pydantic_ai_whole,
            pydantic_ai_streamed,
        )
    }
    for name, (independent, chained) in right.items():
        print(f"{name}: of {runs} runs, {independent} independent and {chained} chained were right")
    if not all(independent for independent, _ in right.values()):
        sys.exit("An agent never got the answer from two independent tools")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2])))
