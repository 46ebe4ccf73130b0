"""What tenuto is compared with: the original trainers' loop, with and without gradient accumulation, and coqui-tts.

The plain loop uses tenuto's networks, losses and fused AdamW, with PyTorch's own convolutions. Run as a script, this
file is a whole trainer in the style of the originals, which `memory.py failures` measures.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from common import read_clip
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from tenuto.config.recipes import load_recipe
from tenuto.config.schema import Config
from tenuto.data.batches.shape import Shape
from tenuto.data.batches.utterances import TTSBatch
from tenuto.data.clips.corpus import Clip
from tenuto.data.text.vocabulary import Vocabulary, to_symbols
from tenuto.gan.optimizer import Optimizer
from tenuto.gan.plan import Plan
from tenuto.gan.state import GAN
from tenuto.gan.tasks import Output, VocoderTask
from tenuto.losses import feature_matching_loss
from tenuto.memory.fake_tensors import FakeTensors
from tenuto.models.bigvgan import Snake
from tenuto.models.discriminators.waveform import PeriodDiscriminator
from tenuto.models.voice import VoiceModel
from tenuto.runtime.distributed import joined
from tenuto.runtime.units import MIB
from tenuto.speedups.cpu_conv import Conv1d, ConvTranspose1d, RowConv2d
from tenuto.training.dataset import load_data
from tenuto.voices.task import VoiceTask

CPU = torch.device("cpu")
VOCABULARY = Vocabulary({}, 60, [], [""], [""], [])


@contextmanager
def plain_layers() -> Iterator[None]:
    """Replace tenuto's faster and leaner layers by the originals' ones, which give the same results."""
    preprocess = PeriodDiscriminator.preprocess
    with (
        patch.object(Conv1d, "forward", nn.Conv1d.forward),
        patch.object(ConvTranspose1d, "forward", nn.ConvTranspose1d.forward),
        patch.object(RowConv2d, "forward", nn.Conv2d.forward),
        patch.object(PeriodDiscriminator, "preprocess", lambda self, wave: preprocess(self, wave).mT.contiguous()),
        patch.object(Snake, "forward", Snake._activate),
    ):
        yield


def plain_step(gan: GAN, batch: Any) -> None:
    """HiFi-GAN's and VITS's own step: the whole batch and all discriminators at once. The update is tenuto's."""
    assert gan.discriminator_optimizer
    (forward,) = gan.task.split(batch, Plan(), gan.task.denominators(batch))
    with gan.autocast():
        output = forward(with_losses=True)
    for optimizer, loss in (
        (gan.discriminator_optimizer, discriminator_loss),
        (gan.generator_optimizer, generator_loss),
    ):
        optimizer.adamw.zero_grad()
        gan.discriminators.prepare(trainable=True)
        gan.scaler.scale(loss(gan, output)).backward()
        _update(gan, optimizer)
    gan.scaler.update()


def accumulating_step(gan: GAN, batch: Any, micro_batch_size: int) -> None:
    """Ordinary gradient accumulation: both losses for each micro-batch in turn, and then both updates.

    The discriminators get the whole batch's gradient. The generator does not get the plain step's: its losses use the
    discriminators from before their update. That saves the second generator pass that tenuto makes.
    """
    gan.discriminators.prepare(trainable=True)
    for forward in gan.task.split(batch, Plan(micro_batch_size), gan.task.denominators(batch)):
        with gan.autocast():
            output = forward(with_losses=True)
        for loss in (discriminator_loss, generator_loss):
            gan.discriminators.requires_grad_(loss is discriminator_loss)
            gan.scaler.scale(loss(gan, output)).backward()
    for optimizer in gan.optimizers:
        _update(gan, optimizer)
        optimizer.adamw.zero_grad()
    gan.scaler.update()


def discriminator_loss(gan: GAN, output: Output) -> Tensor:
    losses = []
    for discriminator in gan.discriminators.values():
        with gan.autocast():
            on_real, on_fake = discriminator(output.real), discriminator(output.fake.detach())
        loss = gan.objective.discriminator_loss(on_real.logits.float(), on_fake.logits.float())
        losses.append(discriminator.loss_weight * loss)
    return output.batch_fraction * torch.stack(losses).sum()


def generator_loss(gan: GAN, output: Output) -> Tensor:
    losses = []
    for discriminator in gan.discriminators.values():
        with gan.autocast():
            on_real, on_fake = discriminator(output.real), discriminator(output.fake)
        adversarial = gan.loss.adversarial * gan.objective.generator_loss(on_real.logits, on_fake.logits.float())
        matching = gan.loss.feature_matching * feature_matching_loss(on_real.features, on_fake.features)
        losses.append(discriminator.loss_weight * (adversarial + matching))
    return output.batch_fraction * torch.stack(losses).sum() + sum(output.losses.values())


def _update(gan: GAN, optimizer: Optimizer) -> None:
    gan.ranks.all_reduce(weight.grad for weight in optimizer.parameters if weight.grad is not None)
    gan.scaler.step(optimizer.adamw)


def random_batch(config: Config, shape: Shape) -> Any:
    """Noise in the shape of a batch. The time and memory of a step do not depend on what it holds."""
    if not config.is_voice:
        return 0.1 * torch.randn(shape.rows, config.data.segment)
    audio, zeros = 0.1 * torch.randn(shape.rows, shape.frames * config.audio.hop), torch.zeros(shape.rows).long()
    ids = torch.randint(VOCABULARY.rows, (shape.rows, shape.tokens))
    return [TTSBatch(audio, ids, zeros + shape.frames, zeros + shape.tokens, zeros, zeros, zeros)]


def live_tensor_mib(config: Config, shape: Shape, step: Callable[..., object]) -> float:
    """The peak size of all tensors during `step(gan, batch)`. It runs on fake tensors, which hold no data."""
    with FakeTensors() as tensors:
        gan = config.build_step(CPU, VOCABULARY)
        for batch_size in (1, shape.rows):  # the first step creates Adam's moments
            step(gan, random_batch(config, shape._replace(rows=batch_size)))
    return float(tensors.peak) / MIB


def coqui_step(is_voice: bool) -> Callable[[Any], None]:
    """The training step of coqui-tts, with its own networks and losses at their published sizes."""
    if is_voice:
        model = import_module("TTS.tts.models.vits").Vits(import_module("TTS.tts.configs.vits_config").VitsConfig())
    else:
        model = import_module("TTS.vocoder.models.gan").GAN(import_module("TTS.vocoder.configs").HifiganConfig())
        model.train_disc = True
    optimizers, losses = model.get_optimizer(), model.get_criterion()

    def step(batch: Any) -> None:
        if is_voice:
            audio, ids, _, tokens, *_ = batch[0]
            fields = {"tokens": ids, "token_lens": tokens, "waveform": audio[:, None]}
            fields |= {"waveform_rel_lens": torch.ones_like(tokens)}
            inputs = model.format_batch_on_device(fields | dict.fromkeys(("d_vectors", "speaker_ids", "language_ids")))
        else:  # its data loader would have computed the mel
            inputs = {"input": torch.randn(len(batch), 80, batch.shape[1] // 256), "waveform": batch[:, None]}
        for index, optimizer in enumerate(optimizers):
            optimizer.zero_grad()
            model.train_step(inputs, losses[index], index)[1]["loss"].backward()
            optimizer.step()

    return step


def _known_ids(symbols: str, vocabulary: Vocabulary) -> Tensor:
    return torch.tensor(vocabulary.ids("".join(symbol for symbol in symbols if symbol in vocabulary.symbols)))


def _collate(clips: list[Clip], config: Config, vocabulary: Vocabulary | None) -> Any:
    """A vocoder gets a random crop of each clip. A voice gets whole clips, padded to the longest."""
    hop, segment = config.audio.hop, config.data.segment
    waves = [torch.tensor(read_clip(clip, config.audio.sample_rate)) for clip in clips]
    if not vocabulary:
        return pad_sequence([wave[np.random.randint(max(len(wave) - segment, 1)) :][:segment] for wave in waves], True)
    ids = [_known_ids(clip.symbols, vocabulary) for clip in clips]
    frames, tokens = torch.tensor([len(wave) // hop for wave in waves]), torch.tensor(list(map(len, ids)))
    speakers = torch.tensor([vocabulary.speakers.index(clip.speaker) for clip in clips])
    languages = torch.tensor([vocabulary.languages.index(clip.language) for clip in clips])
    starts = (torch.rand(len(clips)) * (frames - segment // hop)).long()
    return [TTSBatch(pad_sequence(waves, True), pad_sequence(ids, True), frames, tokens, speakers, languages, starts)]


@torch.no_grad()
def _validate(gan: GAN, clips: list[Clip], config: Config, vocabulary: Vocabulary | None) -> None:
    """Compute every loss, as Amphion does. Then vocode whole clips, as HiFi-GAN does, or plot speech, as Coqui does."""
    import matplotlib.pyplot as plt

    for start in range(0, len(clips), config.train.batch_size):
        batch = _collate(clips[start : start + config.train.batch_size], config, vocabulary)
        output = next(gan.task.split(batch, Plan(), gan.task.denominators(batch)))(with_losses=True)
        discriminator_loss(gan, output), generator_loss(gan, output)
    if isinstance(task := gan.task, VocoderTask):
        for clip in clips:
            task.mel(task.generator(task.mel(torch.tensor(read_clip(clip, config.audio.sample_rate))[None])))
    elif isinstance(task, VoiceTask) and vocabulary and gan.ranks.is_main:
        texts = [to_symbols(text, config.text) for text in config.text.test_sentences]
        waves = [_synthesize(task.generator, _known_ids(text, vocabulary)) for text in texts]
        for figure in [plt.figure(figsize=(16, 10)) for _ in waves]:
            figure.gca().imshow(task.mel(waves.pop())[0], aspect="auto")
            figure.canvas.draw()
            plt.close(figure)


def _synthesize(model: VoiceModel, ids: Tensor) -> Tensor:
    embeddings, mask = model.embed(torch.tensor([0]), torch.tensor([0])), torch.ones(1, 1, len(ids))
    vectors, frames = model.predict(ids[None], mask, embeddings, torch.randn(1, 2, len(ids)))
    prior = vectors.repeat_interleave(frames.flatten().ceil().long(), 2)
    noise = torch.randn(1, model.noise_channels, prior.shape[2])
    latent = model.to_frames(prior, noise, torch.ones_like(prior[:, :1]), embeddings.speaker)
    return model.decode(latent, embeddings.speaker)


def train() -> None:
    parser = argparse.ArgumentParser(description="Train as the original trainers do, and save nothing.")
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--data", action="append")
    parser.add_argument("--validation")
    args = parser.parse_intermixed_args()
    config = load_recipe(args.recipe, args.overrides)
    data = load_data(config, args.data, args.validation, None)
    clips, batch_size, rng = data.split.training, config.train.batch_size, np.random.default_rng(0)
    with joined(CPU) as ranks, plain_layers():
        gan = config.build_step(CPU, data.vocabulary, ranks)
        order: list[int] = []
        for step in range(1, config.train.steps + 1):
            while len(order) < batch_size:
                order += rng.permutation(len(clips)).tolist()
            indices, order = order[ranks.rank : batch_size : ranks.world_size], order[batch_size:]
            plain_step(gan, _collate([clips[index] for index in indices], config, data.vocabulary))
            if step % config.train.validate_every == 0:
                _validate(gan, list(data.split.validation), config, data.vocabulary)


if __name__ == "__main__":
    train()
