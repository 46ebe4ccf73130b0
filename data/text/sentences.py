"""Preparing text of any length for synthesis: sentence splitting, phonemising and checks."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from tenuto.data.text.cleaners import clean
from tenuto.data.text.normalising import normalise
from tenuto.data.text.phonemes import phonemise, phonemiser_of, unreadable
from tenuto.data.text.substitutes import substitutes
from tenuto.data.text.vocabulary import (
    TextConfig,
    TextError,
    Vocabulary,
    list_symbols,
    script_of,
    standard_code,
    tidy,
    to_symbols,
)
from tenuto.data.text.warnings import describe_misreadings, misreadings
from tenuto.runtime.messages import TenutoError, nearest, shorten, warn

MAX_SYMBOLS = 254  # 511 tokens, or about 15 s of speech. Attention's memory grows with the square of this
SENTENCE = re.compile(r"""\S.*?(?:[.!?…؟۔।]+["'”’»«)\]]*(?= |$)|[。！？]+[」』”]*|$)""")  # noqa: RUF001
ABBREVIATION = re.compile(  # initials, titles and the like. Their full stop does not end a sentence
    r"\b(?:(?<![°/])(?<![°\d] |\w-)[A-HJ-Z]"  # a capital is no initial in 20 °C, 5 V or USB-C
    r"|(?<!\d )ms|Ms|(?i:mrs?|drs?|prof|st|mt|capt|lt|sgt|sra?|mme|hr|nr|vs|cf|bzw|e\.g|i\.e|d\.h|z(?=\. ?B))"
    r"|Gen|Col|Rev|(?:No|Fig)(?=\. \d))\. "
)
BULLET = re.compile(r"^ *(?:[-*\u2022\u2013]|#+) +")  # of a list item or a heading
NUMBERED = re.compile(r"\d\d?[.)] ")
SHORT_LINE = 45  # characters. A longer line without a final mark is taken for wrapped prose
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
            if not low <= (value := getattr(self, name)) <= high:
                raise TenutoError(f"The {name.replace('_', ' ')} is {value}; it goes from {low} to {high}.")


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
    if kind == "language":  # any code for the same language, if the regions do not conflict
        wanted, codes = standard_code(name), list(map(standard_code, names))
        if related := [code for code in codes if f"{wanted}-".startswith(f"{code}-") or code.startswith(f"{wanted}-")]:
            return codes.index(wanted if wanted in related else related[0])
    if list(names) == [""]:
        raise TenutoError(f"This voice has one {kind}, which has no name. Do not choose one.")
    raise TenutoError(f"There is no {kind} {name!r}. Did you mean {nearest(name, names)}? It has: {shorten(names)}.")


def prepare(
    text: str, speaker: str | None, language: str | None, vocabulary: Vocabulary, config: TextConfig
) -> PreparedText:
    """Check all of the text and turn it into lines of symbols. The language defaults to the speaker's most frequent."""
    speaker_id = choose("speaker", vocabulary.default_speaker if speaker is None else speaker, vocabulary.speakers)
    usual_language = vocabulary.usual_languages[speaker_id]
    codes = [*vocabulary.languages, *vocabulary.base_languages]
    code = codes[choose("language", usual_language if language is None else language, codes)]
    language_id = vocabulary.languages.index(code if code in vocabulary.languages else usual_language)
    lines, unknown, unread, misread = list[Line](), set[str](), dict[str, str](), dict[str, str]()
    nearest_known = substitutes(vocabulary.symbols, phonemes=config.symbols != "characters")
    for paragraph in _paragraphs(text):
        if config.symbols != "phonemes":
            paragraph = normalise(paragraph, code, for_phonemes=config.symbols == "espeak")
        written = [clean(sentence, code, config, vocabulary) for sentence in _sentences(paragraph)]
        for sentence in written:
            _check_script(sentence, vocabulary)
        if config.symbols == "espeak":
            paragraph, phonemiser = clean(paragraph, code, config, vocabulary), phonemiser_of(code, vocabulary)
            misread |= misreadings(paragraph, code)
            unread |= (words := unreadable(paragraph, code, phonemiser))
            for word in sorted(words, key=len, reverse=True):
                paragraph = paragraph.replace(word, " ")
            sentences = to_symbols(_phonemise(tidy(paragraph), code, phonemiser), config).split("\n")
        else:
            sentences = [to_symbols(sentence, config) for sentence in written]
        for sentence in sentences:
            unknown |= set(sentence) - vocabulary.symbols.keys()
            known = "".join(each if each in vocabulary.symbols else nearest_known.get(each, "") for each in sentence)
            known = known.strip() if "transformers" in vocabulary.cleaners else known
            if any(map(str.isalnum, known)):
                lines += [Line(part, index == 0) for index, part in enumerate(_split_long(known))]
    if unread and not lines:
        raise TextError(next(iter(unread.values())))
    if unread:
        warn(f"skipped {shorten(list(unread))}. For example, {next(iter(unread.values()))}.")
    if not lines:
        detail = f" It does not know {list_symbols(unknown)}." if unknown else ""
        raise TenutoError(f"The text holds nothing that this voice can say.{detail}")
    if replaced := [f"{each!r} as {nearest_known[each]!r}" for each in sorted(unknown & nearest_known.keys())]:
        warn(f"this voice never saw some symbols in training, and says {shorten(replaced)}.", label="note")
    if skipped := unknown - nearest_known.keys():
        warn(f"skipped symbols that this voice never saw in training: {list_symbols(skipped)}.")
    if misread:
        warn(f"{describe_misreadings(misread)}.")
    return PreparedText(lines, speaker_id, language_id)


def _paragraphs(text: str) -> Iterator[str]:
    """A heading or a list item is a paragraph too. Other line breaks make no pause, since prose may be wrapped."""
    paragraph = ""
    for line, following in pairwise([*map(str.strip, text.splitlines()), ""]):
        paragraph += f" {BULLET.sub('', line)}"
        is_short = len(line) < (SHORT_LINE // 2 if following[:1].islower() else SHORT_LINE) and line[-1:].isalnum()
        precedes_item = BULLET.match(following) or NUMBERED.match(following)
        if is_short or not following or precedes_item or re.match("#+ ", line):
            yield tidy(paragraph)
            paragraph = ""


def _sentences(paragraph: str) -> Iterator[str]:
    start, continued = None, {found.end() for found in ABBREVIATION.finditer(paragraph)}
    for found in SENTENCE.finditer(paragraph):
        start = found.start() if start is None else start
        if found.end() + 1 not in continued:
            yield paragraph[start : found.end()]
            start = None


def _phonemise(paragraph: str, language: str, phonemiser: str) -> str:
    """espeak ends a sentence at any full stop that no small letter follows. Undo that after an abbreviation."""
    if phonemiser == "hebrew":  # it finds no sentences
        return "\n".join(phonemise(sentence, language, phonemiser) for sentence in _sentences(paragraph))
    ends = [found.end() for found in ABBREVIATION.finditer(paragraph) if not paragraph[found.end()].islower()]
    parts = (paragraph[start:end] for start, end in pairwise([0, *ends, None]))
    *heads, last = (phonemise(part, language, phonemiser) for part in parts)
    return " ".join([*(head.removesuffix(".") for head in heads), last])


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
