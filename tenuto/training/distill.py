"""Rebuilding what an exported voice lacks, from the voice's own speech. The recovered parts stay frozen.

The voice draws latent frames and decodes them, which pairs each spectrogram with the latent that the posterior encoder
should find in it. The missing half of the duration predictor learns in the same way from the durations that were drawn.
"""

import math
from collections.abc import Iterator
from itertools import cycle
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tenuto.config.schema import Config
from tenuto.data.corpus import Corpus
from tenuto.data.sentences import MAX_SYMBOLS, PreparedText, SynthesisConfig
from tenuto.data.text import Vocabulary
from tenuto.inference.vocoder import join
from tenuto.inference.voice import Synthesizer
from tenuto.models.vits.layers import length_mask
from tenuto.models.vits.model import VITS, Embeddings
from tenuto.runtime.messages import duration, note

POOL_FRAMES = 80_000  # at most: 15 minutes at the usual sizes, and 110 MiB
ROWS, FRAMES, TOKENS = 4, 128, 64  # of a batch
RATE, WARM_UP = 1e-3, 30
DURATIONS_EVERY = 2  # steps. They cost as much as the posterior encoder, and have less to learn


class Pair(NamedTuple):
    """One line of speech, on the host and in half precision."""

    frames: Tensor  # (bins + latent, F): the spectrogram over the latent
    tokens: Tensor  # (2, L): ids over durations
    embeddings: Tensor  # (2,): the speaker and the language


def distill(model: VITS, missing: list[str], config: Config, clips: Corpus, vocabulary: Vocabulary) -> None:
    steps, device, bins = config.train.rebuild_steps, next(model.parameters()).device, config.audio.n_fft // 2 + 1
    torch.manual_seed(config.train.seed)
    model.eval()
    pairs = list(_pairs(Synthesizer(model, config.audio, vocabulary), clips, min(POOL_FRAMES, steps * FRAMES // 2)))
    seconds = sum(pair.frames.shape[1] for pair in pairs) * config.audio.hop / config.audio.sample_rate
    note(f"Rebuilding the missing parts in {steps:,} steps, from {duration(seconds)} of the voice's own speech.")

    weights = [weight for name, weight in model.named_parameters() if name in missing]
    learning = [weight.requires_grad for weight in model.parameters()]
    model.requires_grad_(False)
    adam, history = torch.optim.Adam([weight.requires_grad_() for weight in weights], betas=(0.9, 0.99)), []
    for step in range(steps):
        rows = [pairs[index] for index in torch.randint(len(pairs), (ROWS,))]
        embeddings = model.embed(*torch.stack([row.embeddings for row in rows], 1).to(device))
        frames, mask = (each.to(device) for each in _crops([row.frames for row in rows], FRAMES))
        mean, log_scale = model.posterior(frames[:, :bins], mask, embeddings.speaker)
        error = ((frames[:, bins:] - mean) * (-log_scale).exp()).square() / 2 + log_scale
        loss = (error * mask).mean(1).sum() / mask.sum()
        history.append(loss.detach())
        if step % DURATIONS_EVERY == 0 and any(name.startswith("durations.") for name in missing):
            tokens, mask = (each.to(device) for each in _crops([row.tokens for row in rows], TOKENS))
            loss = loss + _duration_loss(model, tokens, mask, embeddings)
        loss.backward()
        adam.param_groups[0]["lr"] = RATE * min((step + 1) / WARM_UP, (1 + math.cos(math.pi * step / steps)) / 2)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        adam.step()
        adam.zero_grad()
        if (step + 1) % config.train.log_every == 0 or step + 1 == steps:
            note(f"rebuilding, step {step + 1:,}  posterior {fmean(torch.stack(history).tolist()):.3f}")
            history.clear()
    for weight, wanted in zip(model.train().parameters(), learning, strict=True):
        weight.requires_grad_(wanted)


def _pairs(synthesizer: Synthesizer, clips: Corpus, frames: int) -> Iterator[Pair]:
    """Speak the transcripts, in random order and over again, until that many frames are made."""
    vocabulary, random = synthesizer.vocabulary, torch.default_generator
    for index in cycle(torch.randperm(len(clips))[:frames].tolist()):
        clip = clips[index]
        script = PreparedText([], vocabulary.speakers.index(clip.speaker), vocabulary.languages.index(clip.language))
        ids = vocabulary.ids(clip.symbols.replace("\n", " ")[:MAX_SYMBOLS])
        # At a noise of 1 the latents are spread as those of real speech were.
        durations, pieces = synthesizer.latents(ids, script, SynthesisConfig(noise=1, duration_noise=1), random)
        latent = torch.cat(list(pieces), -1)
        wave = torch.from_numpy(join(synthesizer.decode([latent], script.speaker)))
        spectrogram = torch.cat(list(synthesizer.analyse([wave])), -1)
        both = torch.cat([spectrogram, latent]).half().cpu()
        yield Pair(both, torch.stack([torch.tensor(ids), durations]), torch.tensor([script.speaker, script.language]))
        if (frames := frames - latent.shape[1]) <= 0:
            return


def _crops(rows: list[Tensor], length: int) -> tuple[Tensor, Tensor]:
    """A random stretch (B, C, length) of each row, and the mask."""
    crops = [row[:, int(torch.randint(max(row.shape[1] - length, 0) + 1, ())) :][:, :length] for row in rows]
    mask = length_mask(torch.tensor([crop.shape[1] for crop in crops]), length)
    return torch.stack([pad(crop.float(), (0, length - crop.shape[1])) for crop in crops]), mask


def _duration_loss(model: VITS, tokens: Tensor, mask: Tensor, embeddings: Embeddings) -> Tensor:
    state = model.text_encoder(tokens[:, 0].long(), mask, embeddings.language).state
    return model.durations.loss(model.durations.read(state, mask, *embeddings), mask, tokens[:, 1:]) / mask.sum()
