"""From a transcript to token ids, the same way in training and in speaking.

A transcript first becomes a string of symbols, one code point each, with a line break between espeak's sentences.
"""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import BeforeValidator

from tenuto.data.corpus import Clip
from tenuto.runtime.messages import shorten

SpecialTokens = Sequence[Sequence[int]]
"""The ids that open a sentence, that stand around each symbol, and that close it. Any may be empty."""

PIPER_SPECIAL_TOKENS: SpecialTokens = ((1,), (0,), (2,))
FIRST_SYMBOL = 3


@dataclass(frozen=True)
class TextConfig:
    symbols: Literal["characters", "espeak", "phonemes"] = "characters"
    # YAML reads the code for Norwegian as false.
    language: Annotated[str | None, BeforeValidator(lambda code: "no" if code is False else code)] = None
    lowercase: bool = True
    composed: bool = False
    test_sentences: tuple[str, ...] = ()


def tidy(text: str) -> str:
    """Composed characters, with one space for every run of white space and control characters."""
    if not text.isprintable():
        text = "".join(" " if unicodedata.category(c) in ("Cc", "Cs") or c == "\ufeff" else c for c in text)
    return unicodedata.normalize("NFC", " ".join(text.split()))


def to_symbols(text: str, config: TextConfig) -> str:
    """The symbols of characters or phonemes. Accents are symbols of their own, unless `composed`."""
    if config.symbols == "espeak":  # the one letter that it gives composed, before Piper splits it
        return text.replace("c\u0327", "\u00e7") if config.composed else text
    text = text.lower() if config.lowercase and config.symbols == "characters" else text
    return unicodedata.normalize("NFC" if config.composed else "NFD", text)


def count_tokens(symbols: str, frame: SpecialTokens = PIPER_SPECIAL_TOKENS) -> int:
    start, pad, end = map(len, frame)
    return sum(start + pad + len(sentence) * (1 + pad) + end for sentence in _sentences(symbols, frame))


def _sentences(symbols: str, frame: SpecialTokens) -> list[str]:
    """A voice with no token to open or close a sentence read a space between two."""
    return symbols.split("\n") if frame[0] or frame[2] else [symbols.replace("\n", " ")]


def script_of(letter: str) -> str:
    """LATIN, ARABIC, CJK and so on."""
    return unicodedata.name(letter, "UNKNOWN").split()[0]


def list_symbols(symbols: Iterable[str]) -> str:
    return shorten([f"{symbol!r} (U+{ord(symbol):04X})" for symbol in sorted(set(symbols))], limit=30)


@dataclass(frozen=True)
class Vocabulary:
    """All that a voice met in training, by name. It travels in the checkpoint. A lone unnamed one is ""."""

    symbols: dict[str, int]
    rows: int  # of the embedding table
    scripts: list[str]  # none if they are unknown
    speakers: list[str]
    languages: list[str]
    usual_languages: list[str]  # each speaker's most frequent
    frame: SpecialTokens = PIPER_SPECIAL_TOKENS

    def __post_init__(self) -> None:
        ids = [*self.symbols.values(), *(id for ids in self.frame for id in ids)]
        if len(self.frame) != 3 or max(map(len, self.frame)) > 1 or not all(0 <= id < self.rows for id in ids):
            raise ValueError("its symbols and framing tokens do not fit its embedding")

    @staticmethod
    def of(clips: Iterable[Clip], table: Mapping[str, int] | None = None, rows: int = 0) -> "Vocabulary":
        """Symbols are numbered by `table` if there is one, and else in their own order."""
        symbols, written = set[str](), set[str]()
        spoken: dict[str, Counter[str]] = defaultdict(Counter)
        for clip in clips:
            symbols.update(clip.symbols)
            written.update(clip.text)
            spoken[clip.speaker][clip.language] += 1
        ordered = sorted(symbols - {"\n"})
        ids = {symbol: table[symbol] if table else index for index, symbol in enumerate(ordered, FIRST_SYMBOL)}
        # Speakers that are numbers keep their order, so that 0, 1, 2 ... are also their rows.
        speakers = sorted(spoken, key=lambda name: (0, len(name), name) if name.isdigit() else (1, 0, name))
        return Vocabulary(
            ids,
            max(rows, 1 + max(ids.values())),
            sorted({script_of(letter) for letter in written if letter.isalpha()}),
            speakers,
            sorted(set().union(*spoken.values())),
            [spoken[speaker].most_common(1)[0][0] for speaker in speakers],
        )

    def ids(self, symbols: str) -> list[int]:
        (start, pad, end), ids = self.frame, []
        for sentence in _sentences(symbols, self.frame):
            ids += [*start, *pad, *(id for symbol in sentence for id in (self.symbols[symbol], *pad)), *end]
        return ids

    def upon(self, base: "Vocabulary") -> "Vocabulary":
        """These speakers and languages, with all of the base's symbols at their ids. New ones take unused rows."""
        symbols, used = dict(base.symbols), {*base.symbols.values(), *(id for ids in base.frame for id in ids)}
        for symbol, own in self.symbols.items():
            if symbol not in symbols:
                symbols[symbol] = max(used) + 1 if own in used else own
                used.add(symbols[symbol])
        scripts = sorted({*self.scripts, *base.scripts})
        return replace(self, symbols=symbols, rows=max(base.rows, max(used) + 1), scripts=scripts, frame=base.frame)

    def lacks(self, other: "Vocabulary") -> str:
        """What `other` has beyond this one, in words."""
        missing = {
            "symbols": list_symbols(other.symbols.keys() - self.symbols.keys()),
            "speakers": shorten([repr(name) for name in other.speakers if name not in self.speakers]),
            "languages": shorten([repr(name) for name in other.languages if name not in self.languages]),
        }
        return "; ".join(f"{kind} {names}" for kind, names in missing.items() if names)
