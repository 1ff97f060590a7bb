"""A text model that tokenloom built. Rows of any length share a batch, and none is padded."""

from dataclasses import dataclass, field

from operators.interface.errors import GenerationError
from operators.models.encoder.families.text import ANSWER_SPANS, NO_HEAD, TOKEN_LABELS
from operators.models.encoder.prepare import TextGraph
from operators.models.encoder.runner import EncoderRunner
from operators.models.onnx.files import ModelFiles
from operators.models.session import open_built_session
from operators.models.transformer import Floats
from operators.tasks.runtime.batcher import Row
from operators.tasks.runtime.onnx_model import Tensor

_FLOAT = "tensor(float)"


@dataclass(frozen=True)
class BuiltFiles(ModelFiles):
    facts: TextGraph = field(kw_only=True)


class PackedModel:
    """Its inputs and outputs have the names and shapes that an export of the model would have."""

    fixed_batch_size = None

    def __init__(self, files: BuiltFiles, threads: int) -> None:
        path, facts = self.path, self.facts = files.graph, files.facts
        self._runner: EncoderRunner | None = EncoderRunner(open_built_session(path, threads))
        ids = Tensor("tensor(int32)", (None, None))
        self.inputs = {
            name: ids for name in ("input_ids", "token_type_ids") if name in facts.inputs
        }
        for_each_token = Tensor(_FLOAT, (None, None, facts.width))
        self.outputs = {
            NO_HEAD: {"last_hidden_state": for_each_token},
            TOKEN_LABELS: {"logits": for_each_token},
            ANSWER_SPANS: dict.fromkeys(
                ("start_logits", "end_logits"), Tensor(_FLOAT, (None, None))
            ),
        }.get(facts.head, {"logits": Tensor(_FLOAT, (None, facts.width))})

    def run(self, rows: list[Row]) -> list[Row]:
        assert self._runner
        try:
            outputs = self._runner.run([self.facts.inputs_for(row) for row in rows])
        except Exception as error:  # ONNX Runtime's errors share no narrower base class.
            raise GenerationError(f"the model failed on this input: {error}") from None
        return [self._named(output) for output in outputs]

    def close(self) -> None:
        self._runner = None

    def _named(self, output: Floats) -> Row:
        if self.facts.head == ANSWER_SPANS:
            return dict(zip(self.outputs, output.T, strict=True))
        [(name, tensor)] = self.outputs.items()
        return {name: output if len(tensor.shape) == 3 else output[0]}
