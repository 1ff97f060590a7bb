"""From a text model's checkpoint to its cached graph, and from token ids to that graph's inputs."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from operators.models.cache import Entry, cached_build
from operators.models.encoder.families import read_text_model
from operators.models.encoder.families.text import NO_HEAD, TOKEN_LABELS, Request
from operators.models.encoder.form import POSITIONS, Dense, EncoderPrecision, Tokens
from operators.models.info import BUILDER_VERSION
from operators.models.inputs import Inputs
from operators.models.source import read_json
from operators.models.tokenizer import TOKENIZER_FILES, load_tokenizer
from operators.models.weights.files import checkpoint_inputs

logger = logging.getLogger("tokenloom")

_FACTS_FILE = "tokenloom.json"
_CALIBRATION_TEXT = Path(__file__).parents[1] / "build" / "calibration.txt"
_MOST_SAMPLE_TOKENS, _QUERY_WORDS = 192, 7


@dataclass(frozen=True)
class TextGraph:
    head: str
    precision: EncoderPrecision
    inputs: tuple[str, ...]
    width: int  # Of a row of the output.
    padding_id: int | None

    def inputs_for(self, row: Tokens) -> Tokens:
        """`row` has a text's input_ids, and its token_type_ids if the graph takes those."""
        ids = row["input_ids"]
        if self.padding_id is None:
            positions = np.arange(len(ids))
        else:
            counts = ids != self.padding_id
            positions = counts.cumsum() * counts + self.padding_id
        known = {**row, "position_ids": positions, POSITIONS: positions[:, None]}
        return {name: known[name] for name in self.inputs}


def prepare_text_model(
    source: Path, head: str, precision: EncoderPrecision
) -> tuple[Entry, TextGraph]:
    def build(folder: Path) -> None:
        # Most starts find the model in the cache, and need not import the builder.
        from operators.models.encoder.build import build_encoder

        logger.info("Building the %s graph of %s; later starts reuse it", precision, source)
        tokenizer = load_tokenizer(source)
        model, rotates, padding_id = read_text_model(source, Request(head, tokenizer))
        widths = [len(step.linear.weight) for step in model.head if isinstance(step, Dense)]
        names = (*model.tables, *[POSITIONS] * rotates)
        graph = TextGraph(head, precision, names, [model.hidden_size, *widths][-1], padding_id)
        positions = model.tables.get("position_ids")
        longest = positions.rows - 1 - (padding_id or 0) if positions else _MOST_SAMPLE_TOKENS
        rows = _sample_rows(tokenizer, head, longest, model.tables["input_ids"].rows)
        build_encoder(model, precision, folder, [graph.inputs_for(row) for row in rows])
        (folder / _FACTS_FILE).write_bytes(TypeAdapter(TextGraph).dump_json(graph))

    inputs = [checkpoint_inputs(source), Inputs(source, TOKENIZER_FILES)]
    key = ["encoder", head, precision]
    entry = cached_build(source, key, build, precision, BUILDER_VERSION, inputs)
    return entry, TypeAdapter(TextGraph).validate_python(read_json(entry / _FACTS_FILE))


def _sample_rows(tokenizer: Any, head: str, longest: int, vocab_size: int) -> list[Tokens]:
    """Passages and short queries. For a head that may read pairs, half of the passages follow a
    query: their own first words, or another passage's."""
    passages = [*filter(str.strip, _CALIBRATION_TEXT.read_text(encoding="utf-8").splitlines())]
    queries = [" ".join(passage.split()[:_QUERY_WORDS]) for passage in passages]
    examples = [[text] for text in (*passages, *queries)]
    if head not in (NO_HEAD, TOKEN_LABELS):
        for index in range(0, len(passages), 2):
            examples[index].insert(0, queries[index - index % 4])
    options = {"truncation": True, "max_length": min(longest, _MOST_SAMPLE_TOKENS)}
    rows: list[Tokens] = []
    for texts in examples:
        encoded = tokenizer(*texts, return_token_type_ids=True, **options)
        if ids := encoded["input_ids"]:
            types = np.array(encoded["token_type_ids"])
            rows.append({"input_ids": np.minimum(ids, vocab_size - 1), "token_type_ids": types})
    return rows
