"""Limits how many operators run at once."""

import contextvars
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from operators.graph.operator import Operator


class OperatorScheduler:
    """A thread pool. With one worker, it serializes operators that are not thread-safe."""

    def __init__(self, max_workers: int = 1) -> None:
        self._pool = ThreadPoolExecutor(max_workers, thread_name_prefix="tokenloom-operator")

    def can_process(self, /, *args: Any, operator: Operator, **kwargs: Any) -> bool:
        """The first of a pipeline's schedulers that returns True runs the operator."""
        return True

    def submit(self, /, *args: Any, operator: Operator, **kwargs: Any) -> Future[Any]:
        context = contextvars.copy_context()
        return self._pool.submit(lambda: context.run(operator, *args, **kwargs))
