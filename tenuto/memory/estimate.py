"""Estimating the memory of a step by tracing it on fake tensors.

The traced batch has a different prime number of clips, of frames and of tokens. The prime factors of a tensor's size
then show how it grows with each of the three, so one trace gives the memory for any batch shape.
"""

import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._python_dispatch import _disable_current_modes

from tenuto.config.schema import Config
from tenuto.config.train import TrainConfig
from tenuto.data.batches.loader import DataConfig
from tenuto.data.batches.shape import Shape
from tenuto.data.batches.utterances import TTSBatch
from tenuto.data.text.vocabulary import Vocabulary
from tenuto.gan.optimizer import Metrics, Optimizer
from tenuto.gan.plan import Plan
from tenuto.memory.fake_tensors import FakeTensors
from tenuto.models.base import Generator
from tenuto.models.vits import alignment
from tenuto.models.voice import VoiceConfig, VoiceModel
from tenuto.runtime.distributed import Ranks
from tenuto.runtime.messages import TenutoError
from tenuto.speedups.cpu_conv import by_blocks, taps_by_blocks

PROBE = Shape(10007, 2003, 2011)
POWERS = [(clips, frames, tokens) for clips in (0, 1) for frames in (0, 1) for tokens in (0, 1, 2)]
CONVOLUTIONS = (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default)
BY_BLOCKS = (by_blocks, taps_by_blocks)
Polynomial = NDArray[np.float64]  # bytes as a function of clips, frames and tokens: a coefficient for each of POWERS


class UntraceableError(TenutoError):
    """A network cannot run on fake tensors, usually because it reads their values."""


@cache
def _polynomial(size: int) -> Polynomial:
    terms = np.zeros(len(POWERS))
    for index in reversed(range(len(POWERS))):
        if size % (unit := int(np.prod(np.power(PROBE, POWERS[index])))) == 0:
            terms[index] = size // unit
            break
    return terms


def _workspace(operator: Callable[..., Any], tensors: list[torch.Tensor]) -> list[Polynomial]:
    """What an operator allocates internally, which the trace cannot see."""
    if operator is alignment.search:
        return [alignment.WORKSPACE * _polynomial(tensors[0].nbytes)]
    if operator not in CONVOLUTIONS + BY_BLOCKS:
        return []
    copies = [_polynomial(tensor.nbytes) for tensor in tensors]  # in the kernel's own memory layout
    return [*copies, 4 * copies[1]] if operator in BY_BLOCKS else copies  # and the weight's Fourier transform


class Trace(FakeTensors):
    """Records the bytes of live tensors after each operator, without and with the operator's workspace."""

    def __init__(self) -> None:
        super().__init__()
        self._live, self._records = np.zeros(len(POWERS)), list[tuple[Polynomial, Polynomial]]()

    def changed(self, before: int, after: int) -> None:
        self._live = self._live + _polynomial(after) - _polynomial(before)

    def ran(self, operator: Callable[..., Any], tensors: list[torch.Tensor]) -> None:
        workspace = _workspace(operator, tensors)
        if workspace or not self._records or self._live is not self._records[-1][0]:
            self._records.append((self._live, sum(workspace, self._live)))

    def take(self) -> Polynomial:
        """The records since the last call, as (2, records, coefficients)."""
        records, self._records = self._records, []
        return np.stack(records, 1)


def _peaks(records: Polynomial, shape: Shape) -> tuple[float, float]:
    live, with_workspace = (records @ np.power(np.array(shape, float), POWERS).prod(1)).max(1)
    return float(live), float(with_workspace - live)


class _NoUpdate(Optimizer):
    """An update needs no memory beyond Adam's moments, which are counted apart. So it is not traced."""

    def update(self, losses: Metrics, step_metrics: Metrics, ranks: Ranks) -> None:
        step_metrics |= losses
        self.discard_gradients()


class MemoryEstimate:
    """`step` and `validation` return the peak bytes of live tensors, weights included, and the extra workspace."""

    def __init__(self, config: Config, sizes: tuple[int, int, int]) -> None:
        import_module("torch._dynamo")  # an optimiser imports it, and the import must not run on fake tensors
        symbols, speakers, languages = sizes
        self.config, self._trace = config, Trace()
        self._steps: dict[tuple[bool, ...], Polynomial] = {}
        self._windows: dict[int, Polynomial] = {}
        with self._tracing():
            vocabulary = Vocabulary({}, symbols, [], [""] * speakers, [""] * languages, [])
            self._gan = gan = config.build_step(torch.device("cpu"), vocabulary, optimizer_class=_NoUpdate)
        self._trace.take()
        weights = [*gan.task.parameters(), *gan.discriminators.parameters()]
        self.generator = sum(weight.nbytes for weight in gan.task.parameters())
        self.weights = sum(weight.nbytes for weight in weights)
        self.moments = 2 * sum(weight.nbytes for weight in weights if weight.requires_grad)

    def step(
        self, micro_batch: Shape, is_whole_batch: bool, checkpointing: bool, joint_backward: bool = False
    ) -> tuple[float, float]:
        """A split batch is traced as two micro-batches, which take as much memory as any larger number."""
        key = is_whole_batch, checkpointing, joint_backward
        if key not in self._steps:
            self._gan.plan = Plan(PROBE.rows, None, checkpointing, joint_backward=joint_backward)
            with self._tracing(), torch.enable_grad():
                self._gan(self._batch(PROBE.rows * (1 if is_whole_batch else 2)), 0, 0)
            self._steps[key] = self._trace.take()
        return _peaks(self._steps[key], micro_batch)

    def validation(self, window: int) -> tuple[float, float]:
        if window not in self._windows:
            model = self._gan.task.generator
            network = model.decoder if isinstance(model, VoiceModel) else model
            assert isinstance(network, Generator)
            frames, audio = window, self.config.audio
            if isinstance(self.config.model, VoiceConfig):
                audio = self.config.model.decoder_audio(audio)
            while frames <= 5 * network.context // 2:  # as apply_in_chunks does
                frames *= 2
            with self._tracing(), torch.no_grad():
                network(torch.empty(1, audio.bands, frames))
            self._windows[window] = self._trace.take()
        return _peaks(self._windows[window], PROBE)

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        """Tracing leaves the caller's random state alone, and is hidden from the caller's dispatch modes."""
        try:
            with torch.random.fork_rng([]), _disable_current_modes(), self._trace:
                yield
        except TenutoError:
            raise
        except Exception as error:  # a plug-in's code may raise anything
            raise UntraceableError(
                f"memory could not be estimated, since {_users_line(error)} cannot run on tensors without data "
                f"({type(error).__name__}: {str(error).partition(chr(10))[0][:100]})."
            ) from error

    def _batch(self, size: int) -> Any:
        if not self.config.is_voice:
            return torch.empty(size, self.config.data.segment)
        audio, ids = torch.empty(size, PROBE.frames * self.config.audio.hop), torch.empty(size, PROBE.tokens).long()
        return [TTSBatch(audio, ids, *torch.empty(5, size).long())]


def _users_line(error: Exception) -> str:
    """The innermost line of the traceback that lies outside this package and the libraries."""
    others = (str(Path(__file__).parents[1]), sysconfig.get_path("stdlib"), str(Path(torch.__file__).parents[1]), "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(others)]
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "a network"


_cached_estimate = lru_cache(64)(MemoryEstimate)


def estimate_memory(config: Config, vocabulary: Vocabulary | None, half: bool) -> MemoryEstimate:
    """Only the settings that affect memory are passed on, so that runs which share those share one trace."""
    train = TrainConfig(precision="bf16" if half else "fp32", freeze=config.train.freeze)
    sizes = (vocabulary.rows, len(vocabulary.speakers), len(vocabulary.languages)) if vocabulary else (3, 1, 1)
    data = DataConfig(config.data.segment)
    relevant = type(config)(config.model, config.audio, config.discriminators, config.loss, data=data, train=train)
    return _cached_estimate(relevant, sizes)
