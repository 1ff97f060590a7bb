"""The prompt in which a decoder is asked whether a document suits a query. It is the one that
Qwen3-Reranker was trained on."""

from operators.interface.errors import FieldError, ModelLoadError
from operators.models.onnx.files import ModelFiles
from operators.models.source import read_json
from operators.tasks.preprocessing.text import TextEncoder

_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


class JudgePrompt:
    def __init__(self, files: ModelFiles, text: TextEncoder, instruction: str | None) -> None:
        if any(files.folder.glob("*[Pp]ool*/config.json")):
            raise ModelLoadError(
                f"{files.folder} holds an embedder, which was not trained to answer 'yes' or 'no'; "
                "use the task 'embeddings', or a reranker"
            )
        self._text, self._instruction = text, instruction or _INSTRUCTION
        parts = text.token_ids([_OPENING, "<Document>:", _CLOSING, "yes", "no"])
        self._opening, self._between, self._closing, yes, no = parts
        for path in files.folder.glob("*LogitScore/config.json"):
            config = read_json(path)
            if [config.get("true_token_id"), config.get("false_token_id")] != yes + no:
                raise ModelLoadError(
                    f"{path} scores other tokens than 'yes' and 'no', so the model does not "
                    "rerank as Qwen3-Reranker does; use another model"
                )
        text.read_special_tokens_as_text()  # A document must not be able to end the user's turn.

    def encoder(self, instruction: str | None) -> TextEncoder:
        """One that puts each pair of texts into the prompt."""
        [task] = self._text.token_ids([f"<Instruct>: {instruction or self._instruction}\n<Query>:"])
        framed = self._text.framing_pairs(self._opening + task, self._between, self._closing)
        if framed.room(2) < 2:
            raise FieldError(
                "instruction",
                f"with the rest of the prompt, it fills a row of {framed.sequence_length} tokens; "
                "shorten it, or raise sequence_length",
            )
        return framed

    @staticmethod
    def spaced(query: str, documents: list[str]) -> tuple[str, list[str]]:
        """With the spaces around them, since a tokenizer joins those to the text."""
        return f" {query}\n", [f" {document}" for document in documents]
