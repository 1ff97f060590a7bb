"""An agent that calls tools until it can answer, with OpenAI's SDK and the Responses API.

serve run configs/agent.yaml
pip install openai
python examples/agent.py [BASE_URL]
"""

import json
import sys

from openai import OpenAI

base_url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:5543/v1"
client = OpenAI(base_url=base_url, api_key="unused")
model = client.models.list().data[0].id


def get_city(person):
    """Get the city that a person lives in."""
    return {"Ada": "Lisbon, Portugal"}.get(person, "Nobody has that name.")


def get_temperature(city):
    """Get the current temperature in a city."""
    return "23 degrees Celsius" if "Lisbon" in city else "There is no such city."


def describe(function, parameter):
    schema = {"type": "object", "properties": {parameter: {"type": "string"}}}
    return {
        "type": "function",
        "name": function.__name__,
        "description": function.__doc__,
        "parameters": schema | {"required": [parameter], "additionalProperties": False},
    }


functions = {"get_city": get_city, "get_temperature": get_temperature}
tools = [describe(get_city, "person"), describe(get_temperature, "city")]

# The server keeps the conversation, so each request holds only what is new.
items, previous = [{"role": "user", "content": "How warm is it where Ada lives?"}], None
for _ in range(5):
    response = client.responses.create(
        model=model, input=items, previous_response_id=previous, tools=tools, temperature=0
    )
    items, previous = [], response.id
    for call in response.output:
        if call.type == "function_call":
            result = functions[call.name](**json.loads(call.arguments))
            print(f"{call.name}({call.arguments}) -> {result}")
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
            )
    if not items:
        break
print(response.output_text)
