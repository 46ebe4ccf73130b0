"""Choosing the fastest plan that fits a memory budget."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from tenuto.chunking import WINDOW
from tenuto.config.schema import Config
from tenuto.data.buckets import Shape
from tenuto.data.text import Vocabulary
from tenuto.gan.plan import Plan
from tenuto.memory.estimate import estimate_memory
from tenuto.runtime.messages import TenutoError
from tenuto.runtime.units import GIB, MIB, gib

WINDOWS = (WINDOW, WINDOW // 2, WINDOW // 4)
SLACK = 0.08  # of the whole, for the holes between allocations
CPU_LIBRARIES = 230 * MIB  # code and tables that the first steps bring in
CPU_SHAPE = 12 * MIB  # the kernels that are built for each shape
WORKER = 75 * MIB
REBUILD = 250 * MIB  # its pool of speech and its activations
PASSES = 12  # forward passes' worth of work in a step: three through the generator and nine through the critics
OVERHEAD = 1.0  # of a micro-batch, in clips


class Planner:
    def __init__(
        self,
        config: Config,
        vocabulary: Vocabulary | None,
        shapes: list[Shape],
        half_precision: bool,
        process: float | None = None,
        workers: int = 0,
        ranks: int = 1,
        needs_distillation: bool = False,
    ) -> None:
        """`shapes` are those of one rank's batches. On a CPU, `process` is what it holds before it has networks."""
        self.config, self.shapes, self.process, self.workers = config, shapes, process, workers
        self.rows, self.fewest = -(-config.train.batch_size // ranks), config.train.batch_size // ranks
        self.estimate = estimate_memory(config, vocabulary, half_precision)
        self.rebuilding = needs_distillation * (3 * self.estimate.generator + REBUILD)

    def breakdown(self, plan: Plan) -> dict[str, float]:
        """Where the bytes go at the peak."""
        config, estimate = self.config, self.estimate
        peaks = [self._step(plan.micro_batch(shape), plan.checkpointing) for shape in self.shapes]
        live, workspace = max([*peaks, estimate.validation(plan.window)], key=sum)
        samples = 3 * config.data.segment + max(shape.frames for shape in self.shapes) * config.audio.hop
        parts = {
            "weights": estimate.weights + estimate.generator * bool(config.train.ema),
            "optimiser": estimate.moments,
            "activations and gradients": live - estimate.weights,
            "convolutions' workspace": workspace,
            "batch": 4 * self.rows * samples,
        }
        parts["rebuilding"] = max(0, self.rebuilding + estimate.weights - live - estimate.moments)
        if self.process is not None:
            parts["Python and libraries"] = self.process + CPU_LIBRARIES + CPU_SHAPE * len(self.shapes)
            parts["loader workers"] = WORKER * self.workers
        return {name: size for name, size in parts.items() if size} | {"allocator's slack": SLACK * sum(parts.values())}

    def peak(self, plan: Plan) -> float:
        return sum(self.breakdown(plan).values())

    def choose(self, budget: float) -> Plan:
        best: Plan | None = None
        for floor, plan in self._candidates():
            if best and self._cost(best) <= floor:
                break
            fitting = next((each for each in self._variants(plan, budget) if self.peak(each) <= budget), None)
            if fitting and (not best or self._cost(fitting) < self._cost(best)):
                best = fitting
        if best is None:
            raise TenutoError(
                f"A budget of {gib(budget)} is too small: the least that would do is --memory {self.least() / GIB:g}GiB"
                ". A shorter data.segment" + " or data.max_seconds" * self.config.is_voice + " would lower that."
            )
        return best

    def least(self) -> float:
        """With a little to spare, since a process never starts at quite the same size."""
        leanest = min(self.peak(Plan(1, None, each, WINDOWS[-1])) for each in self._checkpointing())
        return math.ceil(20 * 1.01 * leanest / GIB) / 20 * GIB

    def _step(self, part: Shape, checkpointing: bool) -> tuple[float, float]:
        return self.estimate.step(part, part.rows >= self.fewest, checkpointing)

    def _checkpointing(self) -> list[bool]:
        return [False, True] if self.config.train.checkpointing is None else [self.config.train.checkpointing]

    def _candidates(self) -> list[tuple[float, Plan]]:
        """Each limit on clips, the cheapest first. A limit on frames can only add to its cost."""
        train = self.config.train
        most = min(train.micro_batch or self.rows, self.rows)
        limits = [
            most,
            *(rows for rows, _ in groupby(-(-self.rows // n) for n in range(2, self.rows + 1)) if rows < most),
        ]
        plans = [
            Plan(None if rows == self.rows else rows, train.micro_batch_frames, checkpointing)
            for rows in limits
            for checkpointing in self._checkpointing()
        ]
        return sorted(((self._cost(plan), plan) for plan in plans), key=lambda pair: pair[0])

    def _variants(self, plan: Plan, budget: float) -> Iterator[Plan]:
        """Smaller windows cost least. After them, a voice's longest clips can go fewer at a time."""
        sizes = {
            shape._replace(rows=rows).size
            for shape in self.shapes
            for rows in range(1, plan.micro_batch(shape).rows + 1)
        }
        for frames in [plan.frames, *sorted(sizes - {0}, reverse=True)[1:]]:
            if self.peak(replace(plan, frames=frames, window=WINDOWS[-1])) <= budget:
                yield from (replace(plan, frames=frames, window=window) for window in WINDOWS)
                return

    def _cost(self, plan: Plan) -> float:
        """Micro-batches and checkpointing each take one more pass through the generator."""
        total = 0.0
        for shape in self.shapes:
            rows = plan.micro_batch(shape).rows
            passes = PASSES + (rows < self.fewest) + plan.checkpointing
            total += passes * (shape.frames or 1) * (1 + OVERHEAD * -(-shape.rows // rows) / shape.rows)
        return total
