"""A trainer that does what the original ones do, and no more, on our networks. failures.py runs it.

Random batches are padded to their longest clip. Validation takes crops through every discriminator, as in Amphion, and
whole clips through the generator, as in HiFi-GAN. A voice speaks each test sentence whole, and draws it, as in Coqui.
"""

import argparse
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from plain import discriminators_loss, fooling_loss, plain_layers, plain_step
from tenuto.config.recipes import load_recipe
from tenuto.config.schema import Config
from tenuto.data.audio import read_crop, read_whole
from tenuto.data.corpus import Clip
from tenuto.data.text import Vocabulary, to_symbols
from tenuto.data.utterances import TTSBatch
from tenuto.gan.runner import StepRunner
from tenuto.gan.tasks import VocoderTask
from tenuto.models.vits.model import VITS
from tenuto.runtime.distributed import joined
from tenuto.training.dataset import load_data

CPU = torch.device("cpu")


def known_ids(symbols: str, vocabulary: Vocabulary) -> list[int]:
    return vocabulary.ids("".join(filter(vocabulary.symbols.__contains__, symbols)))


def collate(clips: list[Clip], config: Config, vocabulary: Vocabulary | None) -> Any:
    rate, hop, segment = config.audio.sample_rate, config.audio.hop, config.data.segment
    if not vocabulary:
        return torch.tensor(np.stack([read_crop(clip.path, rate, segment, np.random.rand()) for clip in clips]))
    waves = [torch.tensor(read_whole(clip.path, rate)) for clip in clips]
    ids = [torch.tensor(known_ids(clip.symbols, vocabulary)) for clip in clips]
    frames, tokens = torch.tensor([len(wave) // hop for wave in waves]), torch.tensor(list(map(len, ids)))
    embeddings = torch.tensor(
        [(vocabulary.speakers.index(c.speaker), vocabulary.languages.index(c.language)) for c in clips]
    )
    starts = (torch.rand(len(clips)) * (frames - segment // hop)).long()
    return [
        TTSBatch(
            pad_sequence(waves, True),
            pad_sequence(ids, True),
            frames,
            tokens,
            embeddings[:, 0],
            embeddings[:, 1],
            starts,
        )
    ]


@torch.no_grad()
def validate(gan: StepRunner, clips: list[Clip], config: Config, vocabulary: Vocabulary | None) -> None:
    for start in range(0, len(clips), config.train.batch_size):
        batch = collate(clips[start : start + config.train.batch_size], config, vocabulary)
        real, fake, _, _ = next(gan.task.split(batch, gan.plan, gan.task.count(batch)))(True)
        discriminators_loss(gan, real, fake), fooling_loss(gan, real, fake)
    if isinstance(task := gan.task, VocoderTask):
        for clip in clips:
            task.mel(task.generator(task.mel(torch.tensor(read_whole(clip.path, config.audio.sample_rate))[None])))
    elif vocabulary and gan.ranks.is_main:
        sounds = [
            speak(task.generator, known_ids(to_symbols(text, config.text), vocabulary))
            for text in config.text.test_sentences
        ]
        for figure in [plt.figure(figsize=(16, 10)) for _ in sounds]:
            figure.gca().imshow(task.mel(sounds.pop())[0], aspect="auto")
            figure.canvas.draw()
            plt.close(figure)


def speak(model: VITS, ids: list[int]) -> torch.Tensor:
    embeddings, mask = model.embed(torch.tensor([0]), torch.tensor([0])), torch.ones(1, 1, len(ids))
    text, frames = model.predict(torch.tensor([ids]), mask, embeddings, torch.randn(1, 2, len(ids)))
    prior = text.mean.repeat_interleave(frames.flatten().ceil().long(), 2)
    return model.decode(
        model.flow.inverse(prior, torch.ones_like(prior[:, :1]), embeddings.speaker), embeddings.speaker
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--data", action="append")
    parser.add_argument("--validation")
    args = parser.parse_intermixed_args()
    config = load_recipe(args.recipe, args.overrides)
    split, _, vocabulary, _ = load_data(config, args.data, args.validation, None)
    with joined(CPU) as ranks, plain_layers():
        gan, rows, random = config.build_step(CPU, vocabulary, ranks), config.train.batch_size, np.random.default_rng(0)
        order: list[int] = []
        for step in range(1, config.train.steps + 1):
            while len(order) < rows:
                order += random.permutation(len(split.training)).tolist()
            own, order = order[ranks.rank : rows : ranks.world_size], order[rows:]
            plain_step(gan, collate([split.training[index] for index in own], config, vocabulary))
            if step % config.train.validate_every == 0:
                validate(gan, list(split.validation), config, vocabulary)


if __name__ == "__main__":
    main()
