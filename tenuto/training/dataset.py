"""From the paths that a user names to what a run trains on."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tenuto.config.schema import Config
from tenuto.data.corpus import Listing, Split, load_split, recordings
from tenuto.data.crops import Crops
from tenuto.data.filtering import Admission, with_known_speakers
from tenuto.data.mels import GivenMels, MelFolder
from tenuto.data.text import Vocabulary
from tenuto.data.transcripts import Source
from tenuto.data.utterances import Utterances
from tenuto.runtime.distributed import ALONE, Ranks
from tenuto.runtime.messages import TenutoError
from tenuto.training.external_mels import pair


class Material(NamedTuple):
    split: Split
    feed: Crops | Utterances
    vocabulary: Vocabulary | None
    mels: GivenMels | None = None


def gather(
    config: Config,
    data: Sequence[str | Path],
    validation: str | Path | None,
    run_folder: Path | None,
    held_out: Sequence[str] = (),
    vocabulary: Vocabulary | None = None,
    resuming: bool = False,
    ranks: Ranks = ALONE,
) -> Material:
    """A resumed run gives the `held_out` names and the `vocabulary` that it began with; a new one, its base's."""
    audio, batch_size, seed = config.audio, config.train.batch_size, config.train.seed
    if batch_size < ranks.count:
        raise TenutoError(f"A batch of {batch_size} is too few clips for {ranks.count} ranks. Raise --batch-size.")
    share = slice(ranks.index, None, ranks.count)
    admission = Admission(config.text, config.data.max_seconds, audio.sample_rate, audio.hop, vocabulary)

    def listing(argument: str | Path) -> Listing:
        source = Source.parse(argument)
        if config.is_voice:
            return Listing(source.path, admission.entries(source))
        if source.speaker or source.language:
            raise TenutoError(f"{argument}: a vocoder knows no speakers or languages. Give the path alone.")
        return recordings(source.path)

    sources, chosen = [listing(argument) for argument in data], listing(validation) if validation else None
    if not config.is_voice:
        split = load_split(sources, chosen, config.data.held_out, held_out, run_folder)
        mels = pair(split, MelFolder(Path(config.data.mels).expanduser()), audio) if config.data.mels else None
        crops = Crops(split.training, batch_size, seed, audio.sample_rate, config.data.segment, mels, share)
        return Material(split, crops, None, mels)

    with admission.transcribing() as admit:
        split = load_split(sources, chosen, config.data.held_out, held_out, run_folder, admit)
    vocabulary = admission.vocabulary(split.training, resuming)
    feed = Utterances(split.training, vocabulary, config.data, batch_size, seed, audio.sample_rate, audio.hop, share)
    return Material(with_known_speakers(split, vocabulary.speakers), feed, vocabulary)
