"""A batch job on a Ray cluster, with a copy of the model on each of two nodes.

pip install '.[data]'
RAY_ADDRESS=auto python examples/ray_data.py [MODEL]
"""

import json
import sys

import ray

from tokenloom.data import Generate

model = sys.argv[1] if len(sys.argv) > 1 else "hf:HuggingFaceTB/SmolLM2-360M-Instruct"

numbers = ray.data.from_items(
    [{"id": n, "prompt": f"The number after {n} is"} for n in range(64)], override_num_blocks=8
)
answers = numbers.map_batches(
    Generate,
    fn_constructor_kwargs={"model": model, "max_new_tokens": 4},
    compute=ray.data.ActorPoolStrategy(size=2),
    num_cpus=1,  # The threads of each copy.
    batch_size=8,  # For real work, some hundreds keep the model's batches full.
)
for row in answers.iter_rows():
    print(json.dumps({name: row[name] for name in ("id", "text", "error")}))
