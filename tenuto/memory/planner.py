"""Choosing the fastest plan that fits a memory budget."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace

from tenuto import mos
from tenuto.chunking import WINDOW
from tenuto.config.schema import Config
from tenuto.data.batches.buckets import CUDA_GROUP_COST
from tenuto.data.batches.shape import Shape
from tenuto.data.text.vocabulary import Vocabulary
from tenuto.gan.plan import Plan
from tenuto.memory.estimate import estimate_memory
from tenuto.runtime.messages import TenutoError
from tenuto.runtime.units import GIB, MIB, gib

WINDOWS = (WINDOW, WINDOW // 2, WINDOW // 4)  # the chunk sizes for validation
SLACK = 0.08  # the fraction that is added for gaps between allocations
CPU_LIBRARIES = 230 * MIB  # code and tables that PyTorch loads during the first steps
CPU_SHAPE = 12 * MIB  # the kernels that oneDNN builds for each batch shape
WORKER = 75 * MIB  # one loader process, without its batch
OWN_SPEECH = 140 * MIB  # the most that staging/own_speech.py keeps, at the usual sizes
SPEAKER_ENCODER, WHISPER = 150 * MIB, 450 * MIB  # with their libraries. The second is for whisper-tiny
PASSES = 12  # a step's work in forward passes: three for the generator and nine for the discriminators
# The fixed cost of a micro-batch is one clip's worth of work on a CPU. On CUDA it is that of launching its kernels.
CUDA_LAUNCH_CLIPS = 32  # as a number of a vocoder's clips; for a voice, see CUDA_GROUP_COST
SEPARATE_BACKWARD = 0.3  # on CUDA, the extra cost in passes when each sub-discriminator has its own backward call
GRAPH_SLACK = 0.15  # of the activations, since the pool of a CUDA graph cannot be defragmented


def worker_memory(batch_bytes: int) -> int:
    """A loader worker holds its batch, and two more copies while it pickles it."""
    return WORKER + 3 * batch_bytes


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
        distils: bool = False,
        cuda: bool = False,
        batch_bytes: int | None = None,
    ) -> None:
        """`shapes` are those of one rank's batches. On a CPU, `process` is its memory before the networks are built."""
        self.config, self.shapes, self.process, self.workers = config, shapes, process, workers
        # The ranks' parts of a batch differ by one clip if the ranks do not divide it.
        self.batch_size = math.ceil(config.train.batch_size / ranks)
        self.smallest_batch = config.train.batch_size // ranks
        samples = max(config.data.segment, *(shape.frames * config.audio.hop for shape in shapes))
        self.cuda, self.batch_bytes = cuda, batch_bytes or 4 * self.batch_size * samples
        self.estimate = estimate_memory(config, vocabulary, half_precision)
        stages = config.written_stages.values()
        self.speaks = distils or any(stage.data == "base" for stage in stages)
        self.copies = (distils or bool(stages)) + any(stage.control for stage in stages)  # of the generator's weights

    def breakdown(self, plan: Plan) -> dict[str, float]:
        """The bytes at the peak, by what they hold. The names are keys of `tenuto plan --json`."""
        config, estimate = self.config, self.estimate
        peaks = [self._step(plan.micro_batch_shape(shape), plan) for shape in self.shapes]
        live, workspace = max([*peaks, estimate.validation(plan.window)], key=sum)
        parts = {
            "weights": estimate.weights + estimate.generator * bool(config.train.ema),
            "optimiser": estimate.moments,
            "activations and gradients": live - estimate.weights,
            "convolutions' workspace": workspace,
            "batch": self.batch_bytes + 3 * 4 * self.batch_size * config.data.segment,  # and the step's segments
        }
        parts["the base, and a control stage's weights"] = self.copies * estimate.generator
        parts["CUDA graphs"] = GRAPH_SLACK * (live - estimate.weights) * (self.cuda and config.train.cuda_graphs)
        if self.process is not None:
            parts["Python and libraries"] = self.process + CPU_LIBRARIES + CPU_SHAPE * len(self.shapes)
            parts["loader workers"] = self.workers * worker_memory(self.batch_bytes)
            # Up to `workers + 1` batches wait, and one of them is there twice while it is unpickled or collated.
            # Without workers, a batch is read between two steps, when the activations are freed.
            freed = 0 if self.workers else live - estimate.weights
            parts["next batches"] = max(0, (self.workers + 2) * self.batch_bytes - freed)
            parts["MOS predictor"] = mos.MEMORY * mos.is_enabled(config.train.mos)
            parts["the base's own speech"] = OWN_SPEECH * self.speaks
            if config.train.score_sentences and mos.is_enabled(config.train.mos):
                parts["speaker encoder and Whisper"] = SPEAKER_ENCODER + WHISPER * bool(config.train.whisper)
        return {name: size for name, size in parts.items() if size} | {"allocator's slack": SLACK * sum(parts.values())}

    def peak(self, plan: Plan) -> float:
        return sum(self.breakdown(plan).values())

    def choose(self, budget: float) -> Plan:
        """The fastest plan whose peak is within the budget."""
        best: Plan | None = None
        for plan in sorted(self._candidates(), key=self._cost):
            if best and self._cost(best) <= self._cost(plan):  # a plan's variants never cost less than it does
                break
            fitting = next((each for each in self._variants(plan, budget) if self.peak(each) <= budget), None)
            if fitting and (not best or self._cost(fitting) < self._cost(best)):
                best = fitting
        if best is None:
            raise TenutoError(
                f"A budget of {gib(budget)} is too small: the smallest that fits is --memory {self.least() / GIB:g}GiB"
                ". A shorter data.segment" + " or data.max_seconds" * self.config.is_voice + " would lower that."
            )
        return best

    def least(self) -> float:
        """The smallest budget that a plan fits. It is rounded up, since a process's size varies between runs."""
        leanest = min(self.peak(Plan(1, None, each, WINDOWS[-1])) for each in self._checkpointing())
        return math.ceil(20 * 1.01 * leanest / GIB) / 20 * GIB

    def _step(self, micro_batch: Shape, plan: Plan) -> tuple[float, float]:
        is_whole_batch = micro_batch.rows >= self.smallest_batch
        return self.estimate.step(micro_batch, is_whole_batch, plan.checkpointing, plan.joint_backward)

    def _checkpointing(self) -> list[bool]:
        return [False, True] if self.config.train.checkpointing is None else [self.config.train.checkpointing]

    def _candidates(self) -> list[Plan]:
        """The plans for each micro-batch size that splits the batch evenly, or nearly so."""
        train = self.config.train
        most = train.micro_batch or self.batch_size
        sizes = {min(most, math.ceil(self.batch_size / parts)) for parts in range(1, self.batch_size + 1)}
        return [
            Plan(None if rows == self.batch_size else rows, train.micro_batch_frames, checkpointing, WINDOW, joint)
            for rows in sorted(sizes, reverse=True)
            for checkpointing in self._checkpointing()
            for joint in {False, self.cuda}
        ]

    def _variants(self, plan: Plan, budget: float) -> Iterator[Plan]:
        """Ways to make a plan fit: smaller validation chunks, and for a voice the highest limit on frames that fits."""
        sizes = {
            shape._replace(rows=rows).size
            for shape in self.shapes
            for rows in range(1, plan.micro_batch_shape(shape).rows + 1)
        }
        plans = [replace(plan, frames=frames, window=WINDOWS[-1]) for frames in [*sorted(sizes)[:-1], plan.frames]]
        fitting = len(plans) if self.peak(plans[-1]) <= budget else bisect_right(plans, budget, key=self.peak)
        if fitting:
            yield from (replace(plans[fitting - 1], window=window) for window in WINDOWS)

    def _cost(self, plan: Plan) -> float:
        """The relative time of a step. Micro-batches and checkpointing each add a pass through the generator."""
        total = 0.0
        for shape in self.shapes:
            rows = plan.micro_batch_shape(shape).rows
            passes: float = PASSES + (rows < self.smallest_batch) + plan.checkpointing
            clip = overhead = shape.frames or 1
            if self.cuda:
                passes += SEPARATE_BACKWARD * (not plan.joint_backward)
                overhead = CUDA_GROUP_COST if shape.frames else CUDA_LAUNCH_CLIPS
            total += passes * (clip + overhead * math.ceil(shape.rows / rows) / shape.rows)
        return total
