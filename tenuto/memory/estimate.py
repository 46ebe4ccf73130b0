"""How many bytes of tensors a step will hold, found by taking one on tensors that have sizes and no data.

That step has a prime number of clips, of frames and of tokens. The factors of each tensor's size then tell how it
grows with the three, so one trace answers for every shape.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._python_dispatch import _disable_current_modes

from tenuto.config.schema import Config, TrainConfig
from tenuto.data.buckets import Shape
from tenuto.data.loader import DataConfig
from tenuto.data.text import Vocabulary
from tenuto.data.utterances import TTSBatch
from tenuto.gan.optimizer import Metrics, Optimizer
from tenuto.gan.plan import Plan
from tenuto.memory.fake_tensors import FakeTensors
from tenuto.models.base import Generator
from tenuto.runtime.cpu_conv import by_blocks, taps_by_blocks

PROBE = Shape(10007, 2003, 2011)
POWERS = [(rows, frames, tokens) for rows in (0, 1) for frames in (0, 1) for tokens in (0, 1, 2)]
CONVOLUTIONS = (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default)
BY_BLOCKS = (by_blocks, taps_by_blocks)
Terms = NDArray[np.float64]  # bytes as a polynomial: a coefficient for each of POWERS


@cache
def _terms(size: int) -> Terms:
    terms = np.zeros(len(POWERS))
    for index in reversed(range(len(POWERS))):
        if size % (unit := int(np.prod(np.power(PROBE, POWERS[index])))) == 0:
            terms[index] = size // unit
            break
    return terms


class Trace(FakeTensors):
    """The live bytes after each operator, and those with the copies that a convolution makes in its own layout."""

    def __init__(self) -> None:
        super().__init__()
        self._now, self._moments = np.zeros(len(POWERS)), list[tuple[Terms, Terms]]()

    def changed(self, before: int, after: int) -> None:
        self._now = self._now + _terms(after) - _terms(before)

    def ran(self, operator: Callable[..., Any], tensors: list[torch.Tensor]) -> None:
        copies = [_terms(tensor.nbytes) for tensor in tensors if operator in CONVOLUTIONS + BY_BLOCKS]
        copies += [4 * _terms(tensors[1].nbytes)] if operator in BY_BLOCKS else []  # the weight's transform
        if copies or not self._moments or self._now is not self._moments[-1][0]:
            self._moments.append((self._now, sum(copies, self._now)))

    def take(self) -> Terms:
        """(2, moments, terms), since the last call."""
        moments, self._moments = self._moments, []
        return np.stack(moments, 1)


def _peaks(moments: Terms, shape: Shape) -> tuple[float, float]:
    live, working = (moments @ np.power(np.array(shape, float), POWERS).prod(1)).max(1)
    return float(live), float(working - live)


def _free_gradients(optimizer: Optimizer, logged: Metrics, metrics: Metrics) -> None:
    """Stands in for an optimiser's update, which needs no memory beyond Adam's moments."""
    metrics |= logged
    optimizer.adamw.zero_grad()


class MemoryEstimate:
    """Its answers are the peak of live bytes, weights included, and what convolutions take beyond that."""

    def __init__(self, config: Config, sizes: tuple[int, int, int]) -> None:
        import_module("torch._dynamo")  # as an optimiser would; but that can compute, which hollow tensors cannot
        symbols, speakers, languages = sizes
        self.config, self._trace = config, Trace()
        self._steps: dict[tuple[bool, bool], Terms] = {}
        self._windows: dict[int, Terms] = {}
        with self._tracing():
            vocabulary = Vocabulary({}, symbols, [], [""] * speakers, [""] * languages, [])
            self._gan = gan = config.build_step(torch.device("cpu"), vocabulary)
        self._trace.take()
        weights = [*gan.task.parameters(), *gan.discriminators.parameters()]
        self.generator = sum(weight.nbytes for weight in gan.task.parameters())
        self.weights = sum(weight.nbytes for weight in weights)
        self.moments = 2 * sum(weight.nbytes for weight in weights if weight.requires_grad)
        for optimizer in gan.optimizers:
            vars(optimizer)["update"] = partial(_free_gradients, optimizer)

    def step(self, part: Shape, whole: bool, checkpointing: bool) -> tuple[float, float]:
        """Two micro-batches take as much as any number."""
        if (whole, checkpointing) not in self._steps:
            self._gan.plan = Plan(PROBE.rows, None, checkpointing)
            with self._tracing(), torch.enable_grad():
                self._gan(self._batch(PROBE.rows * (1 if whole else 2)), 0, 0)
            self._steps[whole, checkpointing] = self._trace.take()
        return _peaks(self._steps[whole, checkpointing], part)

    def validation(self, window: int) -> tuple[float, float]:
        if window not in self._windows:
            model = self._gan.task.generator
            network = model if isinstance(model, Generator) else model.decoder
            frames, channels = window, getattr(self.config.model, "latent_channels", self.config.audio.bands)
            while frames <= 5 * network.context // 2:  # as in_windows does
                frames *= 2
            with self._tracing(), torch.no_grad():
                network(torch.zeros(1, channels, frames))
            self._windows[window] = self._trace.take()
        return _peaks(self._windows[window], PROBE)

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        """Unseen by the caller's random numbers, and by any counter of operators that it has."""
        with torch.random.fork_rng([]), _disable_current_modes(), self._trace:
            yield

    def _batch(self, rows: int) -> Any:
        if not self.config.is_voice:
            return torch.zeros(rows, self.config.data.segment)
        audio, ids = torch.zeros(rows, PROBE.frames * self.config.audio.hop), torch.zeros(rows, PROBE.tokens).long()
        return [TTSBatch(audio, ids, *torch.zeros(5, rows).long())]


_cached_estimate = lru_cache(64)(MemoryEstimate)


def estimate_memory(config: Config, vocabulary: Vocabulary | None, half_precision: bool) -> MemoryEstimate:
    """Only what bears on memory is passed on, so that runs which share that share one forecast."""
    train = TrainConfig(precision="bf16" if half_precision else "fp32", freeze=config.train.freeze)
    sizes = (vocabulary.rows, len(vocabulary.speakers), len(vocabulary.languages)) if vocabulary else (3, 1, 1)
    data = DataConfig(config.data.segment)
    return _cached_estimate(
        type(config)(config.model, config.audio, config.discriminators, config.loss, data=data, train=train), sizes
    )
