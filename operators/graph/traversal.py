"""Runs one call through a graph of operators."""

from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from operators.graph.operator import StreamingOutput
from operators.graph.routers import GraphRouter, Node, Operators
from operators.graph.scheduler import OperatorScheduler
from operators.graph.state import InferenceState, PipelineState
from operators.graph.waiting import Waiter


@dataclass(frozen=True)
class Graph:
    ops: Operators
    router: GraphRouter
    generator_router: GraphRouter | None
    schedulers: Sequence[OperatorScheduler]
    state: PipelineState


@dataclass(frozen=True)
class Arguments:
    """The caller's arguments, which go to the first operator."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class EventKind(Enum):
    STREAMING = auto()  # The call streams. Precedes every EMITTED and CHUNK.
    EMITTED = auto()  # A StreamingOutput's data_to_yield, which goes straight to the caller.
    CHUNK = auto()  # One of a generator's values, which goes through the rest of the graph.
    RESULT = auto()  # The final output, and the last event.


class Event(NamedTuple):
    kind: EventKind
    value: Any = None


Events = AsyncGenerator[Event]


@dataclass(frozen=True)
class Traversal:
    graph: Graph
    waiter: Waiter
    expand: Callable[[Any, int], Any]
    condense: Callable[[list[Any]], Any]

    async def events(self, value: Any, state: InferenceState) -> Events:
        if _streams(state):
            yield Event(EventKind.STREAMING)
        async with aclosing(self._follow(self._router(state).start_route, value, state)) as events:
            async for event in events:
                yield event

    async def _follow(self, node: Node, value: Any, state: InferenceState) -> Events:
        """Go from `node` to the end of the graph or of the branch."""
        while node not in ((router := self._router(state)).end_route, router.join_route):
            if node == router.split_route:
                step, node = self._split(value, state), router.join_route
            else:
                step = self._visit(node, value, state)
            result = None
            async with aclosing(step):
                async for event in step:
                    if event.kind is EventKind.RESULT:
                        result = event
                    elif event.kind is EventKind.CHUNK:
                        async with aclosing(self._follow_chunk(node, event.value, state)) as later:
                            async for later_event in later:
                                yield later_event
                    else:
                        yield event
            if result is None:
                return
            node, value = self._next(node, result.value, state), result.value
        yield Event(EventKind.RESULT, value)

    async def _follow_chunk(self, past: Node, chunk: Any, state: InferenceState) -> Events:
        """Run a chunk through the rest of the graph. Its result is sent if nothing was emitted."""
        sent = False
        async with aclosing(self._follow(self._next(past, chunk, state), chunk, state)) as events:
            async for event in events:
                if event.kind is not EventKind.RESULT:
                    sent |= event.kind is EventKind.EMITTED
                    yield event
                elif not sent:
                    yield Event(EventKind.CHUNK, event.value)

    async def _visit(self, node: Node, value: Any, state: InferenceState) -> Events:
        output = await self._call(node, value, state)
        if isinstance(output, Generator | AsyncGenerator):
            yield Event(EventKind.STREAMING)
            async with aclosing(self.waiter.read(output)) as chunks:
                async for chunk in chunks:
                    yield Event(EventKind.CHUNK, chunk)
            return
        if _streams(state):
            self._router(state)  # A missing router fails the call, not the first read.
            yield Event(EventKind.STREAMING)
        if isinstance(output, StreamingOutput):
            yield Event(EventKind.EMITTED, output.data_to_yield)
            output = output.data_to_return
        yield Event(EventKind.RESULT, output)

    async def _call(self, node: Node, value: Any, state: InferenceState) -> Any:
        op = self.graph.ops[node]
        if isinstance(value, Arguments):
            args, kwargs = value.args, value.kwargs
        else:
            args, kwargs = ((), value) if isinstance(value, dict) else ((value,), {})
        with state.time(str(node)):
            if op.self_contained:
                return await self.waiter.call(op, args, kwargs)
            kwargs = kwargs | {"inference_state": state, "pipeline_state": self.graph.state}
            for scheduler in self.graph.schedulers:
                if scheduler.can_process(*args, operator=op, **kwargs):
                    return await self.waiter.result(scheduler.submit(*args, operator=op, **kwargs))
            return await self.waiter.call(op, args, kwargs)

    async def _split(self, value: Any, state: InferenceState) -> Events:
        """Branches run concurrently until they end or start to stream, and then one by one."""
        if isinstance(value, Arguments):
            value = value.args[0] if value.args else value.kwargs
        split = self._router(state).split_route
        items = _items(self.expand(value, 1))
        states = [state.copy_state() for _ in items]
        results = []
        async with AsyncExitStack() as stack:
            branches = [
                self._follow(self._next(split, item, state), item, own)
                for item, own in zip(items, states, strict=True)
            ]
            for branch in branches:
                stack.push_async_callback(branch.aclose)
            firsts = await self.waiter.gather([anext(branch, None) for branch in branches])
            for branch, event in zip(branches, firsts, strict=True):
                while event:
                    if event.kind is EventKind.RESULT:
                        results.append(event.value)
                    elif event.kind is EventKind.CHUNK:
                        yield Event(EventKind.CHUNK, self.condense([event.value]))
                    else:
                        yield event
                    event = await anext(branch, None)
        if any(map(_streams, states)):
            state.update_state({"streaming": True})
        if len(results) == len(items):
            yield Event(EventKind.RESULT, self.condense(results))
        elif results:  # Other branches gave chunks, so these outputs join that stream.
            yield Event(EventKind.CHUNK, self.condense(results))

    def _next(self, past: Node, value: Any, state: InferenceState) -> Node:
        router = self._router(state)
        if past not in router.route:  # The operator has just switched to the generator_router.
            return router.start_route
        return router.next(past, self.graph.ops, value)

    def _router(self, state: InferenceState) -> GraphRouter:
        if not _streams(state):
            return self.graph.router
        if self.graph.generator_router is None:
            raise ValueError("`streaming` is set in the state, but there is no generator_router")
        return self.graph.generator_router


def _streams(state: InferenceState) -> bool:
    return bool(state.get_state("streaming"))


def _items(expanded: Any) -> list[Any]:
    # DeepSparse's pipelines return the items together with their number.
    match expanded:
        case tuple((list(items), int())):
            return items
    return list(expanded)
