"""The table of tasks: the built-in ones, and those that users register."""

import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from operators.graph.operator import Operator
from operators.interface.errors import InvalidRequestError, unknown_name
from operators.models.multimodal import MULTIMODAL_ARCHITECTURES

ClassT = TypeVar("ClassT", bound=type[Operator])


@dataclass(frozen=True)
class Task:
    name: str
    # Built-in classes are named, not imported, so that their libraries load only when used.
    pipeline: str | type[Operator]
    aliases: tuple[str, ...] = ()
    # Suffixes of the class names in a config.json's `architectures` that suit the task.
    architectures: tuple[str, ...] = ()
    # Served by the tokenizer, router, prefill and decode deployments, not by one of its own.
    generates: bool = False

    def load(self) -> Any:
        named = self.pipeline
        return pkgutil.resolve_name(named) if isinstance(named, str) else named


BUILT_IN = (
    Task(
        "text_generation",
        "operators.generation.local.pipeline:TextGenerationPipeline",
        aliases=("code_generation", "code_gen", "codegen", "opt", "mpt", "llama", "bloom"),
        architectures=("ForCausalLM", "LMHeadModel", *MULTIMODAL_ARCHITECTURES.values()),
        generates=True,
    ),
    Task(
        "chat", "operators.generation.local.chat:ChatPipeline", aliases=("chatbot",), generates=True
    ),
    Task(
        "text_classification",
        "operators.tasks.pipelines.text_classification:TextClassificationPipeline",
        aliases=("sentiment_analysis", "glue"),
        architectures=("ForSequenceClassification",),
    ),
    Task(
        "question_answering",
        "operators.tasks.pipelines.question_answering:QuestionAnsweringPipeline",
        aliases=("qa",),
        architectures=("ForQuestionAnswering",),
    ),
    Task(
        "token_classification",
        "operators.tasks.pipelines.token_classification:TokenClassificationPipeline",
        aliases=("ner",),
        architectures=("ForTokenClassification",),
    ),
    Task(
        "image_classification",
        "operators.tasks.pipelines.image_classification:ImageClassificationPipeline",
        architectures=("ForImageClassification", "ForImageClassificationWithTeacher"),
    ),
    Task(
        "embeddings",
        "operators.tasks.pipelines.embeddings:EmbeddingsPipeline",
        architectures=("Model", "ForMaskedLM"),
    ),
    Task("rerank", "operators.tasks.pipelines.rerank:RerankPipeline"),
    Task(
        "transformers_embedding_extraction",
        "operators.tasks.pipelines.hidden_states:HiddenStatesPipeline",
    ),
    Task("embedding_extraction", "operators.tasks.pipelines.extraction:ExtractionPipeline"),
)
_registered: dict[str, Task] = {}


class OperatorRegistry:
    @staticmethod
    def register(
        name: str | None = None, alias: str | Sequence[str] | None = None
    ) -> Callable[[ClassT], ClassT]:
        """Make the decorated class a task. The name defaults to the class's."""
        if not isinstance(name, str | None):
            raise ValueError("register needs its brackets: @OperatorRegistry.register(name=...)")

        def add(pipeline: ClassT) -> ClassT:
            # Importing Pipeline here would be circular, so look for one of its methods.
            if not (isinstance(pipeline, type) and hasattr(pipeline, "to_config")):
                raise ValueError(f"a task must be a subclass of Pipeline, not {pipeline!r}")
            aliases = [alias] if isinstance(alias, str) else alias or []
            task = Task(
                _normalize(name or pipeline.__name__), pipeline, tuple(map(_normalize, aliases))
            )
            known = _by_name()
            for taken in known.keys() & {task.name, *task.aliases}:
                # A module that is run again, as in a notebook, may replace its own class.
                if (owner := _path(known[taken].pipeline)) != _path(pipeline):
                    raise ValueError(f"the task name {taken!r} is taken by {owner}")
            _registered[task.name] = task
            return pipeline

        return add


def find_task(name: str) -> Task:
    if name.strip().lower().startswith("import:"):
        raise InvalidRequestError(
            f"task {name!r}: 'import:' tasks are not supported. Import the module yourself, "
            "register its pipeline with @OperatorRegistry.register(name=...), and give that name."
        )
    tasks = _by_name()
    if _normalize(name) not in tasks:
        raise InvalidRequestError(unknown_name("task", name, tasks))
    return tasks[_normalize(name)]


def task_of_class(pipeline: type[Operator]) -> Task | None:
    return next((t for t in _by_name().values() if _path(t.pipeline) == _path(pipeline)), None)


def registered_tasks() -> list[Task]:
    """Users' tasks, to be sent to another process that then calls `adopt_tasks`."""
    return list(_registered.values())


def adopt_tasks(tasks: Iterable[Task]) -> None:
    _registered.update({task.name: task for task in tasks})


def _by_name() -> dict[str, Task]:
    tasks = (*BUILT_IN, *_registered.values())
    return {name: task for task in tasks for name in (task.name, *task.aliases)}


def _normalize(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def _path(pipeline: str | type[Operator]) -> str:
    if isinstance(pipeline, str):
        return pipeline
    return f"{pipeline.__module__}:{pipeline.__qualname__}"
