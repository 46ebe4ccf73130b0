"""Convert transcripts to symbols, and reject the clips that a voice cannot learn from."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache

from tenuto.data.audio import AudioError
from tenuto.data.batches.loader import DataConfig
from tenuto.data.batches.utterances import count_frames
from tenuto.data.cache import Cache
from tenuto.data.clips.corpus import Clip, Corpus
from tenuto.data.clips.entries import Entry
from tenuto.data.clips.measuring import edited
from tenuto.data.clips.scanning import Accept, Split
from tenuto.data.clips.sources import BY_FOLDER, Source, find_clips
from tenuto.data.text.cleaners import clean
from tenuto.data.text.espeak import PIPER_ROWS, espeak_voice, piper_table
from tenuto.data.text.normalising import normalise
from tenuto.data.text.phonemes import phonemiser_of, remembering
from tenuto.data.text.vocabulary import (
    PIPER_SPECIAL_TOKENS,
    TextConfig,
    Vocabulary,
    count_tokens,
    language_family,
    list_symbols,
    standard_code,
    tidy,
    to_symbols,
)
from tenuto.data.text.warnings import describe_misreadings, misreadings
from tenuto.runtime.messages import TenutoError, note, quietly, warn


@dataclass
class ClipFilter:
    config: TextConfig
    max_seconds: float
    sample_rate: int
    hop: int
    known: Vocabulary | None = None  # the vocabulary of the resumed run or of the pretrained model
    edits: bool = True  # whether to cut the silence and set the level. Runs of format 4 or earlier go on without
    normalises: bool = True  # whether to write out numbers, or else leave their clips out. Nor do those runs

    @contextmanager
    def transcribing(self) -> Iterator[Accept]:
        """Yield a function that fills in a clip's symbols, or raises AudioError if the clip is unusable."""
        with Cache("phonemes") if self.config.symbols == "espeak" else nullcontext() as stored, Cache("takes") as takes:
            phonemise = remembering(stored) if stored else None
            # espeak has a few phonemes that Piper's table lacks. A new voice gives them ids of their own.
            table = {*piper_table(), *self.known.symbols, "\n"} if stored and self.known else None

            def accept(clip: Clip) -> Clip:
                if clip.seconds > self.max_seconds:
                    limit = f"data.max_seconds is {self.max_seconds:g}"
                    raise AudioError(clip.path, f"it lasts {clip.seconds:.1f} s and {limit}; split it or raise that")
                text = clean(self._as_spoken(clip), clip.language, self.config, self.known)
                if phonemise:
                    text = phonemise(text, clip.language, phonemiser_of(clip.language, self.known))
                symbols = to_symbols(text, self.config)
                if table and (unknown := set(symbols) - table):
                    warn(f"{clip.label}: skipped phonemes that the voice has no id for: {list_symbols(unknown)}.")
                    symbols = "".join(symbol for symbol in symbols if symbol not in unknown)
                clip = clip._replace(symbols=symbols)
                # Editing holds a whole clip in memory, and `check` without a recipe accepts any length.
                is_bounded = self.max_seconds < math.inf or clip.seconds <= DataConfig.max_seconds
                return self._check_alignable(edited(clip, takes) if self.edits and is_bounded else clip)

            yield accept

    def _as_spoken(self, clip: Clip) -> str:
        if not self.normalises or self.config.symbols == "phonemes":
            return clip.text
        text = normalise(clip.text, clip.language, for_phonemes=self.config.symbols == "espeak")
        if self.config.symbols == "characters" and (numbers := re.findall(r"\d+(?:[.,:]\d+)*", text)):
            cure = "write them as words, or use text.symbols=espeak"
            raise AudioError(clip.path, f"its transcript has digits ({', '.join(numbers)}); {cure}")
        if self.config.symbols == "espeak" and clip.language and (found := misreadings(text, clip.language)):
            raise AudioError(clip.path, describe_misreadings(found))
        return text

    def _check_alignable(self, clip: Clip) -> Clip:
        """Monotonic alignment search needs at least one frame for each token."""
        if not any(map(str.isalnum, clip.symbols)):
            raise AudioError(clip.path, "its transcript has no words")
        tokens = count_tokens(clip.symbols, self.known.special_tokens if self.known else PIPER_SPECIAL_TOKENS)
        frames = count_frames(clip, self.sample_rate, self.hop)
        if tokens > frames:
            raise AudioError(
                clip.path,
                f"its {tokens:,} tokens need a frame each and it has {frames:,}; check the transcript, or use a "
                "smaller audio.hop or a higher audio.sample_rate",
            )
        return clip

    def edited_like_training(self, clips: Corpus) -> Corpus:
        """Edit the clips of --validation too. One that is too long to train on stays as it is."""
        with Cache("takes") as takes:
            return Corpus(
                clip if clip.edit or clip.seconds > self.max_seconds else edited(clip, takes) for clip in clips
            )

    def entries(self, source: Source) -> Iterator[Entry]:
        accent_of = cache(self._known_accent)
        for entry in find_clips(source, "phonemes" if self.config.symbols == "phonemes" else "text"):
            language = tidy(entry.language or self.config.language or "").lower().replace("_", "-")
            yield entry._replace(text=tidy(entry.text), speaker=tidy(entry.speaker), language=accent_of(language))

    def _known_accent(self, language: str) -> str:
        """A voice keeps the accent of espeak's that it learnt, since another has other phonemes for the same words."""
        if not self.known or self.config.symbols != "espeak" or language in ("", *self.known.languages):
            return language
        related = [code for code in self.known.languages if code and language_family(code) == language_family(language)]
        if not related or standard_code(language) == standard_code(self.config.language or "und"):
            return language
        same = [code for code in related if espeak_voice(code) == espeak_voice(language)]
        if not same:
            note(
                f"The voice learnt espeak's phonemes for {related[0]}, so the clips in {language} get those. To teach "
                f"it others, set text.language={language} and train its text encoder."
            )
        return (same or related)[0]

    def entries_on_resume(self, source: Source) -> Iterator[Entry]:
        """Like `entries`, but keep the speakers of a run that began in an earlier checkpoint format.

        Format 1 took no speakers from LibriTTS's paths, and speaker=FOLDER always meant the innermost folder. Up to
        format 4, a name in a caption's text was none. Those names are used if the run knows them for more clips.
        """
        known = set(self.known.speakers if self.known else ())
        by_folder = source.speaker == BY_FOLDER

        def old_name(entry: Entry) -> str:
            if by_folder:
                return tidy(entry.path.absolute().parent.name)
            is_listed = entry.origin and entry.origin[0].suffix.lower() not in (".srt", ".vtt")
            return entry.speaker if source.speaker or is_listed else ""

        if by_folder or "" in known:
            with quietly():
                lead = sum((old_name(entry) in known) - (entry.speaker in known) for entry in self.entries(source))
            if lead > 0:
                note(f"{source.path}: the run keeps the speakers that it began with. A new run would name them anew.")
                return (entry._replace(speaker=old_name(entry)) for entry in self.entries(source))
        return self.entries(source)

    def vocabulary(self, training: Corpus, resuming: bool) -> Vocabulary:
        """Build the vocabulary of the training clips. A resumed run keeps the one that it started with."""
        if self.config.symbols == "espeak":
            # Estonian's and Macedonian's mark for a palatal is Piper's symbol for BOS, and gets its id there.
            found = Vocabulary.of(training, piper_table() | {"^": PIPER_SPECIAL_TOKENS[0][0]}, PIPER_ROWS)
            chosen = {language: phonemiser_of(language, self.known) for language in found.languages}
            found = replace(found, phonemisers={code: name for code, name in chosen.items() if name != "espeak"})
        else:
            found = Vocabulary.of(training)
        for kind, names, remedy in (
            ("speaker", found.speakers, "--data PATH,speaker=NAME"),
            ("language", found.languages, "--data PATH,language=CODE or text.language=CODE"),
        ):
            if "" in names and len(names) > 1:
                path = next(clip.path for clip in training if not getattr(clip, kind))
                raise TenutoError(
                    f"{path} has no {kind}, though other clips do. Give it one in its list, or by {remedy}."
                )
        if not self.known or not resuming:
            if problem := respelt_speaker(found.speakers):
                raise TenutoError(problem)
            found = found.upon(self.known) if self.known else found
            note_missing_questions(found.symbols)
            return found
        known = self.known
        comma = found.symbols.get(",") if self.config.symbols == "espeak" else None
        if comma and "," not in known.symbols and comma not in known.symbols.values():
            # Up to format version 3, ellipses and Chinese commas gave no symbol, so such a run may lack the comma.
            note("The transcripts now have pauses that the voice had no symbol for. It learns the comma from here on.")
            known = replace(known, symbols=known.symbols | {",": comma})
        if new := known.lacks(found):
            raise TenutoError(
                f"The run cannot resume on these clips, since its voice has no place for their {new}. Remove those "
                "clips, or name a new --out."
            )
        return known


def respelt_speaker(speakers: Iterable[str]) -> str | None:
    """A message if two names are likely to be one speaker's, as Ben and ben are."""
    spellings: dict[str, str] = {}
    for name in speakers:
        other = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().strip(".,;:"), name)
        if other != name:
            return f"The speakers {other!r} and {name!r} look like one. Spell them alike, or clearly differently."
    return None


def note_missing_questions(symbols: Iterable[str]) -> None:
    if not set(symbols) & set("?\uff1f\u061f\u055e\u1367"):
        note("The voice gets no question mark from these transcripts, so it will say a question as a statement.")


def with_known_speakers(split: Split, speakers: Sequence[str]) -> Split:
    """Drop validation clips whose speaker has no training clips. A single-speaker voice keeps them all."""
    if len(speakers) == 1:
        return split._replace(validation=Corpus(clip._replace(speaker=speakers[0]) for clip in split.validation))
    known = set(speakers)
    for clip in split.validation:
        if clip.speaker not in known:
            warn(f"left out of validation {clip.label}: no training clip has its speaker, {clip.speaker!r}.")
    validation = Corpus(clip for clip in split.validation if clip.speaker in known)
    if not validation:
        note("No validation clip is left, so val/mel is measured on a training clip.")
    return split._replace(validation=validation or Corpus([split.training[0]]))
