"""A trained model, whoever trained it, and putting its tensors into our modules."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from tenuto.config.schema import Config
from tenuto.data.text import Vocabulary
from tenuto.models.base import Generator
from tenuto.models.vits.model import VITS
from tenuto.runtime import limits
from tenuto.runtime.devices import is_out_of_memory
from tenuto.runtime.messages import TenutoError, shorten

State = dict[str, Tensor]
SPARE = 2**26  # weights, beyond those that weight norm counts twice and an ONNX file lacks
WEIGHT_G, WEIGHT_V = "parametrizations.weight.original0", "parametrizations.weight.original1"  # of weight norm


@dataclass
class Pretrained:
    """Tensors have our names, with weight norm folded or not."""

    name: str
    format: str
    config: Config
    generator: State
    vocabulary: Vocabulary | None = None
    discriminators: State = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)  # that it was read from

    def network(self) -> tuple[Generator | VITS, list[str]]:
        """The generator, ready to play, and the tensors that the file lacks. Only training may need those."""
        with torch.random.fork_rng([]), self._within_reason():
            network = self.config.build_task(self.vocabulary).generator
        missing, spare = load_matching(network, self.generator, self.name)
        needed = [name for name in missing if not name.startswith(VITS.TRAINING_ONLY)]
        if needed or spare:
            problem = f"lacks {parts(needed)}" if needed else f"has more than that describes: {parts(spare)}"
            raise TenutoError(
                f"{self.name} does not match its config: it {problem}. Give the right one with --config. "
                "A fork's changes to the network cannot be imported."
            )
        if (network if isinstance(network, Generator) else network.decoder).context > limits.CONTEXT:
            raise TenutoError(f"{self.name} looks over {limits.CONTEXT:,} frames to each side. Check its dilations.")
        if isinstance(network, Generator):
            network.postprocess = True
        return network.requires_grad_(False).eval(), missing

    @contextmanager
    def _within_reason(self) -> Iterator[None]:
        """Stop building a network that is far larger than the file's, before its weights take any memory."""
        room = 4 * sum(tensor.numel() for tensor in self.generator.values()) + SPARE
        refusal = TenutoError(f"{self.name} does not match its config, which describes a far larger network.")

        def count(_: nn.Module, __: str, weight: Tensor) -> None:
            nonlocal room
            if (room := room - weight.numel()) < 0:
                raise refusal

        try:
            with nn.modules.module.register_module_parameter_registration_hook(count):
                yield
        except RuntimeError as error:
            raise refusal if is_out_of_memory(error) else error from None


def load_matching(module: nn.Module, state: State, source: str) -> tuple[list[str], list[str]]:
    """Load what has a place. Returns the names of the module's tensors that got nothing, and of those left over."""
    wanted = module.state_dict()
    state = _respelt(state, wanted)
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


def _respelt(state: State, wanted: State) -> State:
    """Fold or unfold weight norm wherever the module has it the other way."""
    state = dict(state)
    for name in list(state):
        if name.endswith("weight") and (layer := name.removesuffix("weight")) + WEIGHT_V in wanted:
            weight = state.pop(name).float()
            gain = torch.norm_except_dim(weight)
            state[layer + WEIGHT_G], state[layer + WEIGHT_V] = gain, weight + (gain == 0)  # a direction is never zero
        elif name.endswith(WEIGHT_G) and (layer := name.removesuffix(WEIGHT_G)) + "weight" in wanted:
            direction = state.pop(layer + WEIGHT_V).float()
            state[layer + "weight"] = direction * state.pop(name) / torch.norm_except_dim(direction)
    return state


def parts(names: Iterable[str], among: Iterable[str] = ()) -> str:
    """Tensors in words: by the largest modules that hold none of the others `among` which they stand."""
    names = list(names)
    others = {prefix for name in set(among).difference(names) for prefix in _prefixes(name)}
    shortest = (next(prefix for prefix in _prefixes(name) if prefix not in others) for name in names)
    return shorten(list(dict.fromkeys(shortest if others else names)), limit=12)


def _prefixes(name: str) -> list[str]:
    return [name[: dot.start()] for dot in re.finditer(r"\.|$", name)]
