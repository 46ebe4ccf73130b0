"""`tenuto.load`: opening any supported model as a `Vocoder` or a `Voice`."""

from pathlib import Path

from tenuto.checkpoints.reader import read_model
from tenuto.config import plugins
from tenuto.inference.vocoder import Vocoder
from tenuto.inference.voice import Voice
from tenuto.models.base import Generator
from tenuto.runtime.devices import pick_device
from tenuto.speedups.cpu_conv import use_cpu_convolutions


def load(
    model: str | Path,
    device: str | None = None,
    *,
    config: str | Path | None = None,
    plugin: plugins.PluginFiles = None,
    blend: float | None = None,
) -> Vocoder | Voice:
    """Open a run folder, a tenuto checkpoint or export, another trainer's model, an hf:// address or builtin:vocoder.

    `blend` moves a voice from `vits_finetune` back towards its base: 1 is the voice, and 0 the base.
    """
    with plugins.loaded(plugin):
        target, pretrained = pick_device(device), read_model(model, config, blend=blend)
        network, missing = pretrained.network()
    use_cpu_convolutions(network)
    if isinstance(network, Generator):
        return Vocoder(network.to(target), pretrained.config.audio)
    assert pretrained.vocabulary
    has_posterior = not any(name.startswith("posterior.") for name in missing)
    return Voice(network.to(target), pretrained.config, pretrained.vocabulary, has_posterior)
