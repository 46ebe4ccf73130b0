"""One training step of coqui-tts, with its own networks and losses at their default, published sizes."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch


def coqui_step(voice: bool, device: torch.device) -> Callable[[Any], None]:
    if voice:
        config = import_module("TTS.tts.configs.vits_config").VitsConfig()
        model = import_module("TTS.tts.models.vits").Vits(config)
    else:
        model = import_module("TTS.vocoder.models.gan").GAN(import_module("TTS.vocoder.configs").HifiganConfig())
        model.train_disc = True
    model.to(device)
    optimizers, losses = model.get_optimizer(), [each.to(device) for each in model.get_criterion()]

    def step(batch: Any) -> None:
        if voice:
            audio, ids, _, tokens, *_ = batch[0]
            fields = {
                "tokens": ids,
                "token_lens": tokens,
                "waveform": audio[:, None],
                "waveform_rel_lens": tokens * 0 + 1,
            }
            given = model.format_batch_on_device(fields | dict.fromkeys(("d_vectors", "speaker_ids", "language_ids")))
        else:  # its loader would have made the mel
            given = {
                "input": batch.new_zeros(len(batch), 80, batch.shape[1] // 256).normal_(),
                "waveform": batch[:, None],
            }
        for index, optimizer in enumerate(optimizers):
            optimizer.zero_grad()
            model.train_step(given, losses[index], index)[1]["loss"].backward()
            optimizer.step()

    return step
