"""Labels reviews with `tokenloom batch`. It needs no server, and a second run has nothing to do.

python examples/batch_job.py [MODEL]
"""

import json
import subprocess
import sys
from pathlib import Path

REVIEWS = {
    "r1": "A wonderful film. I loved every minute.",
    "r2": "Terrible. I want my money back.",
    "r3": "The best soup in town!",
}
model = sys.argv[1] if len(sys.argv) > 1 else "hf:HuggingFaceTB/SmolLM2-360M-Instruct"
source, target = Path("reviews.jsonl"), Path("labels.jsonl")

with source.open("w", encoding="utf-8") as file:
    for review_id, review in REVIEWS.items():
        row = {
            "id": review_id,  # A field of our own, which the output keeps.
            "prompt": f"Review: {review}\nIs this review positive or negative?",
            "choice": ["positive", "negative"],  # A generation option.
        }
        print(json.dumps(row), file=file)

command = ["tokenloom", "batch", model, source, target, "--chat", "--keep-order"]
subprocess.run([sys.executable, "-m", *command], check=True)

with target.open(encoding="utf-8") as file:
    for row in map(json.loads, file):
        print(row["id"], row.get("error") or row["text"])
