"""The agents that agent_frameworks.py runs, in the frameworks' own environment."""

import asyncio
import sys

import agents
import pydantic_ai

QUESTION = "Look up which city Ada lives in. Then get the temperature in that city."
calls: list[tuple[str, str]] = []


def get_city(person: str) -> str:
    """Get the city that a person lives in."""
    calls.append(("get_city", person))
    return "Lisbon"


def get_temperature(city: str) -> str:
    """Get the current temperature in a city."""
    calls.append(("get_temperature", city))
    return "23 degrees Celsius" if "Lisbon" in city else f"There is no city called {city}."


def openai_agent(model: str) -> agents.Agent:
    tools = [agents.function_tool(get_city), agents.function_tool(get_temperature)]
    return agents.Agent(name="Assistant", model=model, tools=tools)


def pydantic_agent(model: str) -> pydantic_ai.Agent:
    return pydantic_ai.Agent(f"openai:{model}", tools=[get_city, get_temperature])


async def openai_agents_whole(model: str) -> str:
    return (await agents.Runner.run(openai_agent(model), QUESTION)).final_output


async def openai_agents_streamed_by_response_id(model: str) -> str:
    run = agents.Runner.run_streamed(openai_agent(model), QUESTION, auto_previous_response_id=True)
    async for _ in run.stream_events():
        pass
    return run.final_output


async def pydantic_ai_whole(model: str) -> str:
    return (await pydantic_agent(model).run(QUESTION)).output


async def pydantic_ai_streamed(model: str) -> str:
    async def read(_, events) -> None:
        async for _ in events:
            pass

    return (await pydantic_agent(model).run(QUESTION, event_stream_handler=read)).output


async def main(model: str, runs: int) -> None:
    """An error ends it. A wrong answer is the model's doing, unless there is never a right one."""
    finished = {}
    for agent in (
        openai_agents_whole,
        openai_agents_streamed_by_response_id,
        pydantic_ai_whole,
        pydantic_ai_streamed,
    ):
        finished[agent.__name__] = 0
        for _ in range(runs):
            calls.clear()
            answer = await agent(model)
            print(agent.__name__, calls, repr(answer))
            used_both = {("get_city", "Ada"), ("get_temperature", "Lisbon")} <= set(calls)
            finished[agent.__name__] += used_both and "23" in answer
    for name, count in finished.items():
        print(f"{name}: both tools and the right answer in {count} of {runs} runs")
    if not all(finished.values()):
        sys.exit("An agent never finished the loop")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2])))
