"""`tenuto.load`: from a MODEL argument to something that vocodes or speaks."""

from pathlib import Path

from tenuto.checkpoints.reader import read_model
from tenuto.config import plugins
from tenuto.inference.vocoder import Vocoder
from tenuto.inference.voice import Voice
from tenuto.models.base import Generator
from tenuto.runtime.devices import pick_device


def load(
    model: str | Path,
    device: str | None = None,
    *,
    config: str | Path | None = None,
    plugin: plugins.PluginFiles = None,
) -> Vocoder | Voice:
    """Open a run folder, one of our files, another trainer's checkpoint, a Piper voice or an hf:// name."""
    with plugins.loaded(plugin):
        target, trained = pick_device(device), read_model(model, config)
    network, missing = trained.network()
    if isinstance(network, Generator):
        return Vocoder(network.to(target), trained.config.audio)
    assert trained.vocabulary
    listens = not any(name.startswith("posterior.") for name in missing)
    return Voice(network.to(target), trained.config, trained.vocabulary, listens)
