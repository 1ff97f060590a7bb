"""vLLM's and Ollama's names, and ours for them. Errors and the manual both read these tables."""

from collections.abc import Collection
from typing import NamedTuple


class Row(NamedTuple):
    """Each of the first three is a list of names, with spaces between them."""

    vllm: str
    ollama: str
    ours: str
    note: str = ""


COMMANDS = (
    Row("complete", "", "generate"),
    Row("", "run", "chat"),
    Row("run-batch", "", "batch"),
    Row("", "pull create", "build"),
    Row("", "list ls rm", "cache"),
)
ENDPOINT_KEYS = (
    Row("--model", "FROM", "model --model-path", "It is a hub name or a folder, and never GGUF."),
    Row("--served-model-name", "", "name", "Further names go into `aliases`."),
    Row("", "keep_alive OLLAMA_KEEP_ALIVE", "idle_timeout", "Without it, the model stays loaded."),
    Row("--runner --convert", "", "task"),
)
SETTINGS = (
    Row("--max-model-len", "num_ctx OLLAMA_CONTEXT_LENGTH", "sequence_length"),
    Row("--dtype --quantization", "--quantize", "precision", "It is int8, int4 or float32."),
    Row("--max-num-seqs", "OLLAMA_NUM_PARALLEL", "max_active_sequences"),
    Row("--max-num-batched-tokens", "num_batch", "prefill_chunk_size"),
    Row("--enable-chunked-prefill", "", "prefill_chunk_size", "Prefill is always chunked."),
    Row(
        "--gpu-memory-utilization --kv-cache-memory-bytes VLLM_CPU_KVCACHE_SPACE",
        "",
        "kv_cache_memory",
        "It is a size, such as 4GiB.",
    ),
    Row(
        "--enable-prefix-caching --no-enable-prefix-caching",
        "",
        "prefix_cache_memory",
        "The cache is on unless that is 0.",
    ),
    Row("--enable-lora --lora-modules", "ADAPTER", "adapters --adapter"),
    Row(
        "--speculative-config --speculative-model", "", "draft_model", "Prompt lookup is on anyway."
    ),
    Row("--chat-template", "TEMPLATE", "chat_template", "It is Jinja."),
    Row("--tokenizer-revision", "", "revision"),
    Row("--override-generation-config", "PARAMETER", "generation_config"),
    Row("VLLM_CPU_OMP_THREADS_BIND", "num_thread", "num_cores", "It is a number of cores."),
)
SERVER_KEYS = (
    Row("--api-key VLLM_API_KEY", "", "api_keys"),
    Row("--scheduling-policy", "", "", "A request's `priority` always counts, within its key."),
    Row("--allowed-origins", "OLLAMA_ORIGINS", "cors_origins"),
    Row("", "OLLAMA_MAX_LOADED_MODELS", "model_memory", "It is a size, such as 12GB."),
    Row("", "OLLAMA_MAX_QUEUE", "max_queued_requests"),
    Row("--disable-uvicorn-access-log", "", "access_log"),
)
WITHOUT_SETTING = (
    Row("--enable-auto-tool-choice --tool-call-parser", "", "", "Tool calls are always read."),
    Row("--reasoning-parser --enable-reasoning", "", "", "Reasoning is always kept apart."),
    Row(
        "--guided-decoding-backend --structured-outputs-config",
        "",
        "",
        "Structured output always uses llguidance.",
    ),
    Row(
        "--tensor-parallel-size --pipeline-parallel-size --data-parallel-size",
        "",
        "",
        "A replica holds a whole model; for more, set `num_replicas` of the decode deployment.",
    ),
    Row(
        "--device --enforce-eager --cpu-offload-gb --swap-space",
        "num_gpu main_gpu",
        "",
        "Models always run on the CPU.",
    ),
    Row("--kv-cache-dtype", "OLLAMA_KV_CACHE_TYPE", "", "The KV's format follows `precision`."),
    Row("--block-size", "", "", "A page holds 16 tokens."),
    Row("--trust-remote-code", "", "", "A model's own code is never run."),
    Row("--tokenizer --tokenizer-mode", "", "", "The tokenizer is the model's own."),
    Row("--download-dir", "OLLAMA_MODELS", "", "Set `HF_HUB_CACHE` and `TOKENLOOM_CACHE`."),
    Row("--root-path", "", "", "Set `route_prefix` in the Serve config."),
    Row("", "OLLAMA_HOST", "", "Give `--host` and `--port`."),
)
FIELDS = (
    Row("max_tokens max_completion_tokens", "num_predict", "max_tokens max_new_tokens"),
    Row("n best_of", "", "n num_return_sequences"),
    Row("stream", "stream", "stream streaming"),
    Row("", "repeat_penalty", "repetition_penalty"),
    Row("guided_json", "format", "json_schema"),
    Row("guided_regex", "", "regex"),
    Row("guided_choice", "", "choice"),
    Row("guided_grammar", "", "grammar"),
    Row("structured_outputs guided_decoding", "", "json_schema regex choice grammar"),
    Row(
        "structural_tag whitespace_pattern guided_whitespace_pattern",
        "",
        "grammar",
        "A grammar can describe any layout.",
    ),
    Row(
        "disable_additional_properties",
        "",
        "",
        "Set `additionalProperties` to false in the schema.",
    ),
    Row("", "think", "reasoning_effort chat_template_kwargs"),
    Row("", "system", "messages", "They may begin with a system message."),
    Row("", "images", "", "Put each in the `images` of a message."),
    Row("", "raw", "prompt", "A prompt never goes through the chat template."),
    Row("", "options", "", "Put its fields at the top of the body."),
    Row("", "truncate shift", "truncate_prompt_tokens"),
    Row("", "typical_p tfs_z mirostat", "min_p"),
    Row("use_beam_search length_penalty", "", "n num_return_sequences", "There is no beam search."),
    Row("bad_words logits_processors", "", "logit_bias", "A bias of -100 bans a token."),
    Row("repetition_detection", "", "repetition_penalty"),
    Row("logprob_token_ids", "", "top_logprobs logprobs"),
    Row(
        "prompt_logprobs",
        "",
        "",
        "A prompt is scored by `echo` with `logprobs` on `/v1/completions`, "
        "and by `include_prompt_logits` on `infer`.",
    ),
    Row("prompt_embeds", "", "prompt", "It is text or token ids."),
    Row("return_prompt_text", "", "", "`/tokenize` and `/detokenize` show the prompt."),
)
ROUTES = (
    Row("", "/api/chat", "/v1/chat/completions"),
    Row("", "/api/generate", "/v1/completions"),
    Row("", "/api/embed /api/embeddings", "/v1/embeddings"),
    Row("", "/api/tags /api/ps /api/show", "/v1/models"),
    Row("/score /v1/score", "", "/v1/rerank"),
)
# Where each kind of name belongs, for one that was given elsewhere.
_PLACES = (
    (SETTINGS, "a setting in an endpoint's `kwargs`"),
    (ENDPOINT_KEYS, "a key of an endpoint"),
    (SERVER_KEYS, "a key of the server config"),
    (WITHOUT_SETTING, ""),
    (FIELDS, "a field of a request to generate"),
)


def renamed(name: str, known: Collection[str]) -> str | None:
    """Offers the one of `known` that does what `name` does in vLLM or Ollama."""
    spelling = {_plain(ours): ours for ours in known}
    for table in (*(table for table, _ in _PLACES), COMMANDS, ROUTES):
        for row in _rows(name, table):
            if ours := [spelling[n] for n in map(_plain, row.ours.split()) if n in spelling]:
                return f"did you mean {' or '.join(map(repr, ours))}? {row.note}".rstrip()
    return None


def elsewhere(name: str) -> str | None:
    """Says what does the work of vLLM's or Ollama's `name`, where no known name does."""
    for table, place in _PLACES:
        for row in _rows(name, table):
            ours = " or ".join(repr(ours) for ours in row.ours.split() if ours[0] != "-")
            fix = f"use {ours}, {place}" if ours else "leave it out"
            return f"{fix}. {row.note}" if row.note else fix
    return None


def _rows(name: str, table: tuple[Row, ...]) -> list[Row]:
    return [row for row in table if _plain(name) in map(_plain, f"{row.vllm} {row.ollama}".split())]


def _plain(name: str) -> str:
    """A flag, a config key and a variable may spell one name."""
    return name.lstrip("-").replace("-", "_").lower()
