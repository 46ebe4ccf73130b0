"""Build a run's training and validation sets, its loader and its vocabulary from the paths that the user gave."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tenuto.config.schema import Config
from tenuto.data.batches.buckets import CUDA_GROUP_COST, GROUP_COST
from tenuto.data.batches.crops import CropLoader
from tenuto.data.batches.mels import GivenMels
from tenuto.data.batches.utterances import UtteranceLoader
from tenuto.data.clips.filtering import ClipFilter, with_known_speakers
from tenuto.data.clips.scanning import Listing, Split, load_split, recordings
from tenuto.data.clips.sources import Source
from tenuto.data.text.vocabulary import Vocabulary
from tenuto.preparation.screening import mismatches
from tenuto.runtime.distributed import SINGLE_PROCESS, Ranks
from tenuto.runtime.messages import TenutoError
from tenuto.training.external_mels import pair


class TrainingData(NamedTuple):
    split: Split
    loader: CropLoader | UtteranceLoader
    vocabulary: Vocabulary | None
    mels: GivenMels | None = None

    @property
    def batch_bytes(self) -> int:
        """The largest batch that any rank gets. Given mels are taken to be as large as their audio."""
        if isinstance(loader := self.loader, CropLoader):
            return 4 * loader.shapes[0].rows * loader.segment * (2 if self.mels else 1)
        return 4 * loader.hop * int(loader.buckets.longest_batch[:: loader.share.step].sum())


def load_data(
    config: Config,
    data: Sequence[str | Path],
    validation: str | Path | None,
    run_folder: Path | None,
    held_out: Sequence[str] = (),
    vocabulary: Vocabulary | None = None,
    resuming: bool = False,
    ranks: Ranks = SINGLE_PROCESS,
    cuda: bool = False,
    edits_takes: bool = True,
) -> TrainingData:
    """Scan and split the data, and build the loader.

    A resumed run passes its validation clips' names (`held_out`) and its `vocabulary`. A fine-tuning run passes the
    pretrained model's vocabulary.
    """
    audio, batch_size, seed = config.audio, config.train.batch_size, config.train.seed
    if batch_size < ranks.world_size:
        raise TenutoError(f"A batch of {batch_size} is too few clips for {ranks.world_size} ranks. Raise --batch-size.")
    share = slice(ranks.rank, None, ranks.world_size)
    clip_filter = ClipFilter(
        config.text,
        config.data.max_seconds,
        audio.sample_rate,
        audio.hop,
        vocabulary,
        edits=edits_takes,
        normalises=edits_takes,
    )

    def listing(argument: str | Path) -> Listing:
        if not config.is_voice:
            return recordings(argument)
        source = Source.parse(argument)
        return Listing(source.path, clip_filter.entries_on_resume(source) if resuming else clip_filter.entries(source))

    sources = [listing(argument) for argument in data]
    validation_source = listing(validation) if validation else None
    if not config.is_voice:
        split = load_split(sources, validation_source, config.data.held_out, held_out, run_folder)
        mels = pair(split, Path(config.data.mels).expanduser(), audio) if config.data.mels else None
        if config.data.balance and len(set(split.training.speakers())) == 1:
            raise TenutoError(
                "data.balance finds only one speaker. Give each speaker a folder, or give --data a list whose header "
                "has the columns audio and speaker."
            )
        segment, balances, augments = config.data.segment, bool(config.data.balance), config.data.augment
        crops = CropLoader(
            split.training, batch_size, seed, audio.sample_rate, segment, mels, share, balances, augments
        )
        return TrainingData(split, crops, None, mels)

    with clip_filter.transcribing() as accept:
        screen = mismatches if edits_takes else None
        split = load_split(sources, validation_source, config.data.held_out, held_out, run_folder, accept, screen)
    if edits_takes and validation:
        split = split._replace(validation=clip_filter.edited_like_training(split.validation))
    vocabulary = clip_filter.vocabulary(split.training, resuming)
    group_cost = CUDA_GROUP_COST if cuda else GROUP_COST
    loader = UtteranceLoader(
        split.training, vocabulary, config.data, batch_size, seed, audio.sample_rate, audio.hop, share, group_cost
    )
    return TrainingData(with_known_speakers(split, vocabulary.speakers), loader, vocabulary)
