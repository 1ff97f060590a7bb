"""How a sentence-transformers model wants its texts read."""

from typing import NamedTuple

from operators.interface.errors import ModelLoadError
from operators.models.onnx.files import ModelFiles
from operators.models.source import read_json

_USUAL_FILE = "sentence_bert_config.json"
# Each changes the tokens that the model reads, or the model itself.
_UNSUPPORTED = (
    *("query_length", "document_length", "query_expansion"),
    *("processing_kwargs", "config_args", "config_kwargs"),
)


class SentenceConfig(NamedTuple):
    length: int | None = None
    lowers_case: bool = False


def read_sentence_config(files: ModelFiles) -> SentenceConfig:
    # Early releases named the file after the model's family.
    paths = [files.folder / _USUAL_FILE, *sorted(files.folder.glob("sentence_*_config.json"))]
    if not (path := next((path for path in paths if path.exists()), None)):
        return SentenceConfig()
    config = read_json(path)
    if option := next(filter(config.get, _UNSUPPORTED), None):
        raise ModelLoadError(
            f"{path} sets {option}, which is not supported; remove it from a copy of the model "
            "to get the vectors without it"
        )
    if "message" in (config.get("modality_config") or ()):
        raise ModelLoadError(
            f"{path} puts each text in a chat template, which is not supported; remove 'message' "
            "from modality_config in a copy of the model, and apply the template yourself"
        )
    of_tokenizer = config.get("processor_kwargs") or config.get("tokenizer_args") or {}
    length = of_tokenizer.get("model_max_length") or config.get("max_seq_length")
    return SentenceConfig(length, bool(config.get("do_lower_case")))
