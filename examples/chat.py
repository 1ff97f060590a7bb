"""A streamed chat of two turns, with OpenAI's SDK.

make serve
pip install openai
python examples/chat.py [BASE_URL]
"""

import sys

from openai import OpenAI

base_url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:5543/v1"
client = OpenAI(base_url=base_url, api_key="unused")
model = client.models.list().data[0].id

messages = []
for question in ("What is the capital of France?", "Which river flows through it?"):
    print(f"> {question}")
    messages.append({"role": "user", "content": question})
    stream = client.chat.completions.create(
        model=model, messages=messages, max_tokens=40, temperature=0, stream=True
    )
    reply = ""
    for chunk in stream:
        piece = chunk.choices[0].delta.content or ""
        print(piece, end="", flush=True)
        reply += piece
    print()
    messages.append({"role": "assistant", "content": reply})
