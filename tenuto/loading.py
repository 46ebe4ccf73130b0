"""From a MODEL argument to something that vocodes or speaks."""

from pathlib import Path

from tenuto import checkpoint
from tenuto.devices import pick_device
from tenuto.inference import Vocoder
from tenuto.messages import TenutoError
from tenuto.models.base import Generator
from tenuto.voice import Voice


def load(model: str | Path, device: str | None = None) -> Vocoder | Voice:
    """Open a checkpoint file, or the newest checkpoint of a run folder."""
    path = Path(model)
    if not path.exists():
        raise TenutoError(f"{path} does not exist. Give a run folder or a checkpoint file.")
    found = checkpoint.newest(path, lazy=True) if path.is_dir() else (path, checkpoint.read(path, lazy=True))
    if found is None:
        raise TenutoError(f"{path} holds no checkpoints/. Give the folder that was train's --out, or a checkpoint.")
    config, state, vocabulary = found[1].config, found[1].state, found[1].vocabulary
    generator = config.build_task(vocabulary).generator
    generator.load_state_dict(state.get("average", state["generator"]))
    generator.requires_grad_(False).eval().to(pick_device(device))
    if isinstance(generator, Generator):
        return Vocoder(generator, config.audio)
    assert vocabulary
    return Voice(generator, config.audio, config.text, vocabulary)
