"""Runs in an environment that has openvino-genai. Each line of input is one case to time."""

import json
import sys
import time

import openvino_genai as genai

scheduler = genai.SchedulerConfig()
scheduler.cache_size = 1  # GB.
pipeline = genai.ContinuousBatchingPipeline(sys.argv[1], scheduler, "CPU")

for line in sys.stdin:
    prompts_by_client, count = json.loads(line)
    config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
    config.apply_chat_template = False
    start, tokens = time.perf_counter(), 0
    for prompts in zip(*prompts_by_client, strict=True):
        ids = [pipeline.get_tokenizer().encode(prompt).input_ids for prompt in prompts]
        results = pipeline.generate(ids, [config] * len(ids))
        tokens += sum(len(result.m_generation_ids[0]) for result in results)
    assert tokens == count * sum(map(len, prompts_by_client))
    print("rate", tokens / (time.perf_counter() - start), flush=True)
