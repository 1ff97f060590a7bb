"""Retrieval-augmented generation: search by embeddings, rerank, and answer from the best passage.

serve run configs/agent.yaml
python examples/rag.py [BASE_URL]
"""

import sys

import numpy as np
import requests

QUESTION = "At what time does the ferry to Norra leave on Sundays?"
PASSAGES = [
    "On weekdays, the ferry to Norra leaves at 7:15.",
    "The harbour cafe sells soup and fresh bread.",
    "On Sundays, the ferry to Norra leaves at 10:40.",
    "Bicycles travel free on every ferry.",
    "The lighthouse was built in 1874.",
]
base_url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:5543/v1"


def post(route, **body):
    """Without `model`, the server's first model for that route answers."""
    reply = requests.post(f"{base_url}/{route}", json=body, timeout=120)
    if not reply.ok:
        sys.exit(reply.text)
    return reply.json()


def embed(texts):
    return np.array([item["embedding"] for item in post("embeddings", input=texts)["data"]])


# The vectors have unit length, so their product is the cosine similarity.
similarities = embed(PASSAGES) @ embed([QUESTION])[0]
candidates = [PASSAGES[index] for index in np.argsort(-similarities)[:3]]

[best] = post("rerank", query=QUESTION, documents=candidates, top_n=1)["results"]
source = candidates[best["index"]]

messages = [{"role": "user", "content": f"{source}\n\nAnswer from the text above. {QUESTION}"}]
reply = post("chat/completions", messages=messages, max_tokens=40, temperature=0)
print("Source:", source)
print("Answer:", reply["choices"][0]["message"]["content"])
