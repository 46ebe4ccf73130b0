"""Preparing text of any length for synthesis: sentence splitting, phonemising and checks."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tenuto.data.phonemes import phonemise
from tenuto.data.text import TextConfig, Vocabulary, list_symbols, script_of, tidy, to_symbols
from tenuto.runtime.messages import TenutoError, nearest, shorten, warn

MAX_SYMBOLS = 254  # 511 tokens, or about 15 s of speech. Attention's memory grows with the square of this
SENTENCE = re.compile(r"""\S.*?(?:[.!?…؟۔।]+["'”’»«)\]]*(?= |$)|[。！？]+[」』”]*|$)""")  # noqa: RUF001
ABBREVIATION = re.compile(r"(?:^|\W)(?:[A-Z]|Mrs?|Ms|Dr|Prof|St|Nr|vs|e\.g|i\.e|z\. ?B)\.$")  # not a sentence end
CLAUSE_END = r"[,;:،؛、，；] ?"  # noqa: RUF001


@dataclass(frozen=True)
class SynthesisConfig:
    """The `delivery` section. In VITS's terms: 1 / length_scale, noise_scale and noise_scale_w."""

    speed: float = 1.0
    noise: float = 0.667
    duration_noise: float = 0.8
    pause: float = 0.25
    seed: int = 0

    def __post_init__(self) -> None:
        ranges = {"speed": (0.1, 10), "noise": (0, 10), "duration_noise": (0, 10), "pause": (0, 60), "seed": (0, 2**63)}
        for name, (low, high) in ranges.items():
            if not low <= getattr(self, name) <= high:
                raise TenutoError(
                    f"The {name.replace('_', ' ')} is {getattr(self, name)}; it goes from {low} to {high}."
                )


class Line(NamedTuple):
    """A sentence, or a part of a long one, that is synthesised in one pass."""

    symbols: str
    opens_sentence: bool


class PreparedText(NamedTuple):
    lines: list[Line]
    speaker: int
    language: int


def choose(kind: str, name: str | None, names: Sequence[str]) -> int:
    """The id of the speaker or language called `name`. With no name, it is the first."""
    if name is None:
        if len(names) > 1:
            warn(f"no {kind} was chosen, so it is {names[0]}, the first of: {shorten(names)}.")
        return 0
    name = tidy(str(name))
    if matches := [each for each in names if each == name] or [each for each in names if each.lower() == name.lower()]:
        return names.index(matches[0])
    if list(names) == [""]:
        raise TenutoError(f"This voice has one {kind}, which has no name. Do not choose one.")
    raise TenutoError(f"There is no {kind} {name!r}. Did you mean {nearest(name, names)}? It has: {shorten(names)}.")


def prepare(
    text: str, speaker: str | None, language: str | None, vocabulary: Vocabulary, config: TextConfig
) -> PreparedText:
    """Check all of the text and turn it into lines of symbols. The language defaults to the speaker's most frequent."""
    speaker_id = choose("speaker", speaker, vocabulary.speakers)
    language_id = choose(
        "language", vocabulary.usual_languages[speaker_id] if language is None else language, vocabulary.languages
    )
    lines, unknown = list[Line](), set[str]()
    for paragraph in map(tidy, re.split(r"\n\s*\n", text.replace("\r\n", "\n").replace("\r", "\n"))):
        written = list(_sentences(paragraph))
        for sentence in written:
            _check_script(sentence, vocabulary)
        if config.symbols == "espeak":
            sentences = to_symbols(phonemise(paragraph, vocabulary.languages[language_id]), config).split("\n")
        else:
            sentences = [to_symbols(sentence, config) for sentence in written]
        for sentence in sentences:
            unknown |= set(sentence) - vocabulary.symbols.keys()
            known = "".join(symbol for symbol in sentence if symbol in vocabulary.symbols)
            if any(map(str.isalnum, known)):
                lines += [Line(part, index == 0) for index, part in enumerate(_split_long(known))]
    if not lines:
        detail = f" It does not know {list_symbols(unknown)}." if unknown else ""
        raise TenutoError(f"The text holds nothing that this voice can say.{detail}")
    if unknown:
        warn(f"skipped symbols that this voice never saw in training: {list_symbols(unknown)}.")
    return PreparedText(lines, speaker_id, language_id)


def _sentences(paragraph: str) -> Iterator[str]:
    start = None
    for found in SENTENCE.finditer(paragraph):
        start = found.start() if start is None else start
        if found.end() == len(paragraph) or not ABBREVIATION.search(found[0][-8:]):
            yield paragraph[start : found.end()]
            start = None


def _check_script(sentence: str, vocabulary: Vocabulary) -> None:
    letters = [letter for letter in re.sub(r"\[\[.*?\]\]", "", sentence) if letter.isalpha()]
    foreign = [letter for letter in letters if script_of(letter) not in vocabulary.scripts]
    if vocabulary.scripts and 2 * len(foreign) > len(letters):
        raise TenutoError(
            f"This voice never saw the script of {sentence[:60]!r}: {list_symbols(foreign)}. "
            f"It reads {', '.join(vocabulary.scripts).title()}."
        )


def _split_long(sentence: str) -> Iterator[str]:
    """Split a long sentence after a clause if possible, otherwise after a word, otherwise anywhere."""
    start = 0
    while len(sentence) - start > MAX_SYMBOLS:
        # Balance the last two parts, so that the last is never a single word.
        head = sentence[start : start + min(MAX_SYMBOLS, 2 * (len(sentence) - start) // 3)]
        breaks = (re.match(f".{{{len(head) // 3},}}{mark}", head) for mark in (CLAUSE_END, " "))
        length = next((found.end() for found in breaks if found), len(head))
        yield head[:length].strip() or head[:length]
        start += length
    yield sentence[start:].lstrip() if start else sentence
