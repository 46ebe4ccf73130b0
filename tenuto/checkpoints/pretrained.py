"""A pretrained model from any source, and loading its tensors into our modules."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from tenuto.checkpoints.progress import Progress
from tenuto.config.schema import Config
from tenuto.data.text.vocabulary import Vocabulary
from tenuto.models.base import Generator
from tenuto.models.voice import VoiceModel
from tenuto.runtime import limits
from tenuto.runtime.devices import is_out_of_memory
from tenuto.runtime.messages import TenutoError, shorten

State = dict[str, Tensor]
EXTRA_PARAMETERS = 2**26  # how far a network may exceed four times the parameter count of its file
WEIGHT_G, WEIGHT_V = "parametrizations.weight.original0", "parametrizations.weight.original1"  # of weight norm


@dataclass
class Pretrained:
    """A model as read from its files. The tensors have tenuto's names, and weight norm may be folded or not."""

    name: str
    format: str
    config: Config
    generator: State
    vocabulary: Vocabulary | None = None
    discriminators: State = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)  # the files that it was read from
    progress: Progress | None = None  # only a tenuto checkpoint has it
    base: State = field(default_factory=dict)  # the weights before fine-tuning, if the run had stages
    trained_on: Tensor | None = None  # the digests of its training clips, if its checkpoint records them

    def network(self) -> tuple[Generator | VoiceModel, list[str]]:
        """Build the generator for inference. Also return the names of the training-only tensors that the file lacks."""
        with torch.random.fork_rng([]), self._size_limit():
            network = self.config.build_task(self.vocabulary).generator
        missing, unexpected = load_matching(network.state_dict(), self.generator, self.name)
        needed = [name for name in missing if not name.startswith(VoiceModel.TRAINING_ONLY)]
        if needed or unexpected:
            problem = "lacks" if needed else "has unexpected tensors:"
            raise TenutoError(
                f"{self.name} does not match its config: it {problem} {summarise_names(needed or unexpected)}. "
                "Give the right one with --config. A fork's changes to the network cannot be imported."
            )
        assert isinstance(network, Generator | VoiceModel)
        if network.context > limits.CONTEXT:
            raise TenutoError(
                f"{self.name} has a receptive field of over {limits.CONTEXT:,} frames to each side. "
                "Check its dilations."
            )
        if isinstance(network, Generator):
            network.postprocess = True
        return network.requires_grad_(False).eval(), missing

    @contextmanager
    def _size_limit(self) -> Iterator[None]:
        """Refuse a config that describes a far larger network than the file holds, before memory runs out."""
        remaining = 4 * sum(tensor.numel() for tensor in self.generator.values()) + EXTRA_PARAMETERS
        refusal = TenutoError(f"{self.name} does not match its config, which describes a far larger network.")

        def count(_: nn.Module, __: str, weight: Tensor) -> None:
            nonlocal remaining
            if (remaining := remaining - weight.numel()) < 0:
                raise refusal

        try:
            with nn.modules.module.register_module_parameter_registration_hook(count):
                yield
        except RuntimeError as error:
            raise refusal if is_out_of_memory(error) else error from None


def load_matching(wanted: State, state: State, source: str) -> tuple[list[str], list[str]]:
    """Copy `state` into the tensors of `wanted` that have the same names. Return the missing and unexpected names."""
    state = _match_weight_norm(state, wanted)
    for name in sorted(state.keys() & wanted.keys()):
        if state[name].squeeze().shape != wanted[name].squeeze().shape:
            raise TenutoError(
                f"{source} has {name} as {list(state[name].shape)}, where the configuration makes it "
                f"{list(wanted[name].shape)}. Check its config, and leave out any option that changes a size."
            )
        if not state[name].isfinite().all():
            raise TenutoError(f"{source} has NaN or infinite values in {name}. Take an earlier checkpoint.")
        wanted[name].copy_(state[name].reshape_as(wanted[name]))
    return [name for name in wanted if name not in state], [name for name in state if name not in wanted]


def _match_weight_norm(state: State, wanted: State) -> State:
    """Convert between a plain weight and weight norm's g and v, to match the form that the module uses."""
    state = dict(state)
    for name in list(state):
        if name.endswith("weight") and (layer := name.removesuffix("weight")) + WEIGHT_V in wanted:
            weight = state.pop(name).float()
            gain = _channel_norms(weight)
            state[layer + WEIGHT_G], state[layer + WEIGHT_V] = gain, weight + (gain == 0)  # v must not be zero
        elif name.endswith(WEIGHT_G) and (layer := name.removesuffix(WEIGHT_G)) + "weight" in wanted:
            direction = state.pop(layer + WEIGHT_V).float()
            state[layer + "weight"] = direction * state.pop(name) / _channel_norms(direction)
    return state


def _channel_norms(weight: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(weight, dim=tuple(range(1, weight.ndim)), keepdim=True)
    return norms


def summarise_names(names: Iterable[str], among: Iterable[str] = ()) -> str:
    """List tensor names for a message. A module's name stands for its tensors if `names` has all that `among` has."""
    names = list(names)
    others = {prefix for name in set(among).difference(names) for prefix in _prefixes(name)}
    shortest = (next(prefix for prefix in _prefixes(name) if prefix not in others) for name in names)
    return shorten(list(dict.fromkeys(shortest if others else names)), limit=12)


def _prefixes(name: str) -> list[str]:
    return [name[: dot.start()] for dot in re.finditer(r"\.|$", name)]
