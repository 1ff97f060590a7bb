"""A simulation of large clusters: the real scheduler, invented engines and a simulated clock.

Each engine's steps take the time that they take on this machine.
"""

import argparse
import heapq
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from benchmarks.common import DEFAULT_MODEL, held_out_tokens, open_timer, print_table
from benchmarks.invented import LIMITS, InventedEngine
from operators.models.prepare import prepare_model
from scheduler.engine.outbox import FrameOutbox
from scheduler.messages import Frame, Options, Plan, Prompt, Request
from scheduler.router.scheduler import Scheduler

SIZES = LIMITS.batch_sizes
CLIENTS_A_REPLICA = 16
HOP_SECONDS = 0.003
WARM_UP_SECONDS = 4


@dataclass(frozen=True)
class Costs:
    prompt_token: float
    steps: list[float]  # For each of SIZES.
    router_frame: float = 0.0  # The router handles one frame at a time.


@dataclass
class _Replica:
    name: str
    engine: InventedEngine = field(default_factory=InventedEngine)
    outbox: FrameOutbox = field(default_factory=FrameOutbox)
    stepping: bool = False
    telling: bool = False


class Simulation:
    def __init__(self, replicas: int, costs: Costs) -> None:
        """It has as many prefill as decode replicas, and its clients never pause."""
        self._costs, self._rng = costs, random.Random(0)
        self._scheduler = Scheduler(LIMITS)
        self._replicas: dict[str, _Replica] = {}
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._serial = itertools.count()
        self._now = self._router_free = 0.0
        self._tokens = self._frames = 0
        for stage, number in itertools.product(("prefill", "decode"), range(replicas)):
            name = f"{stage}{number}"
            self._replicas[name] = _Replica(name)
            self._scheduler.add_replica(name, stage, name)
        for _ in range(replicas * CLIENTS_A_REPLICA):
            self._after(self._rng.uniform(0, 2), self._submit)

    def run(self, seconds: float) -> tuple[float, float]:
        """Tokens and frames a second."""
        self._tokens = self._frames = 0
        end = self._now + seconds
        while self._now < end:
            self._now, _, action = heapq.heappop(self._agenda)
            action()
        return self._tokens / seconds, self._frames / seconds

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (self._now + seconds, next(self._serial), action))

    def _submit(self) -> None:
        length, new = (self._rng.randint(64, 192) for _ in range(2))
        request = Request(str(next(self._serial)), (Prompt((0,) * length, 0),), 1, Options(new))
        self._scheduler.submit("client", request)
        self._send_plans()

    def _send_plans(self) -> None:
        for name in sorted(self._scheduler.take_replanned()):
            if plan := self._scheduler.take_plan(name):
                self._after(HOP_SECONDS, partial(self._receive, self._replicas[name], plan))

    def _receive(self, replica: _Replica, plan: Plan) -> None:
        replica.engine.apply(plan)
        if not replica.stepping:
            self._step(replica)

    def _step(self, replica: _Replica, done: Frame | None = None) -> None:
        if done:
            replica.outbox.add(done, self._now)
            self._after(replica.outbox.due_in(self._now), partial(self._tell, replica))
        replica.stepping = not replica.engine.idle
        if replica.stepping:
            frame = replica.engine.step()
            if frame.handoffs:
                seconds = frame.tokens_processed * self._costs.prompt_token
            else:
                seconds = np.interp(frame.tokens_processed, SIZES, self._costs.steps)
            self._after(float(seconds), partial(self._step, replica, frame))

    def _tell(self, replica: _Replica) -> None:
        """One call at a time, as on a real connection: behind a busy router, frames grow."""
        due = replica.outbox.due_in(self._now)
        if not replica.telling and due is not None and due < 1e-9:
            replica.telling = True
            start = max(self._router_free, self._now + HOP_SECONDS)
            self._router_free = start + self._costs.router_frame
            report = partial(self._report, replica, replica.outbox.take(self._now))
            self._after(self._router_free - self._now, report)

    def _report(self, replica: _Replica, frame: Frame) -> None:
        self._frames += 1
        for update in self._scheduler.apply(replica.name, frame).get("client", ()):
            self._tokens += 1
            if update.is_last:
                self._after(4 * HOP_SECONDS, self._submit)
        self._send_plans()
        replica.telling = False
        self._after(HOP_SECONDS, partial(self._tell, replica))


def measure_costs(name: str) -> Costs:
    prepared = prepare_model(name, "int8")
    timer, prompt = open_timer(prepared), held_out_tokens(prepared)[:128]
    rates = np.median([timer.rates(prompt, SIZES) for _ in range(3)], axis=0)
    return Costs(1 / rates[0], [n / rate for n, rate in zip(SIZES, rates[1:], strict=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--replicas", type=int, nargs="+", default=[1, 8, 64, 256])
    parser.add_argument("--router-frames", type=float, required=True, help="see benchmarks.router")
    args = parser.parse_args()

    free = measure_costs(args.model)
    print(f"Steps of {SIZES} rows: {np.round(np.array(free.steps) * 1000, 1)} ms")
    print(f"A prompt token: {free.prompt_token * 1000:.2f} ms\n")
    rows, alone = [], None
    for replicas in args.replicas:
        rows.append([replicas])
        for costs in (free, Costs(free.prompt_token, free.steps, 1 / args.router_frames)):
            simulation = Simulation(replicas, costs)
            simulation.run(WARM_UP_SECONDS)
            tokens, frames = simulation.run(max(6, 200 / replicas))
            alone = alone or tokens / replicas
            rows[-1] += [f"{tokens:.0f}", f"{frames:.0f}", f"{tokens / replicas / alone:.0%}"]
    columns = ["Tokens a second", "Frames a second", "Efficiency"]
    print_table(["Decode replicas", *columns, *(f"{c}, real router" for c in columns)], rows)


if __name__ == "__main__":
    main()
