"""From a transcript to token ids. Training and inference share this code.

A transcript first becomes a string of symbols, one code point each. Line breaks separate espeak's sentences.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count
from pathlib import Path
from typing import Annotated, Literal

import langcodes
from pydantic import BeforeValidator

from tenuto.data.audio import AudioError
from tenuto.data.clips.corpus import Clip
from tenuto.runtime.messages import shorten

SpecialTokens = Sequence[Sequence[int]]
"""The ids of BOS, of the blank that surrounds each symbol, and of EOS. Each is empty if the voice does not use it."""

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


class TextError(AudioError):
    """A text that the voice cannot read. In a corpus, its clip is left out for this reason."""

    def __init__(self, reason: str) -> None:
        super().__init__(Path(), reason)
        self.args = (f"{reason}.",)


@cache
def standard_code(language: str) -> str:
    """The usual BCP 47 form, in lower case: en_GB gives en-gb, deu de, cmn zh, and nb no. Other names are kept."""
    code = langcodes.standardize_tag(language, macro=True) if langcodes.tag_is_valid(language) else language
    return re.sub(r"^nb\b", "no", code.lower())


def language_family(language: str) -> str:
    """The standard code without its region: en for en_US and for en-gb-x-rp."""
    return standard_code(language).split("-")[0]


def has_dotless_i(language: str) -> bool:
    """Whether the language's I is the capital of a dotless i, as in Turkish."""
    return language_family(language) in ("tr", "az", "crh", "gag", "tt")


def tidy(text: str) -> str:
    """Normalise to NFC, and replace each run of white space and control characters by one space."""
    if not text.isprintable():
        text = "".join(" " if unicodedata.category(c) in ("Cc", "Cs") or c == "\ufeff" else c for c in text)
    return unicodedata.normalize("NFC", " ".join(text.split()))


def to_symbols(text: str, config: TextConfig) -> str:
    """Normalise characters or phonemes to the voice's symbols. Accents are separate symbols unless `composed`."""
    if config.symbols == "espeak":  # Piper decomposes ç, espeak's only composed phoneme
        return text.replace("c\u0327", "\u00e7") if config.composed else text
    text = text.lower() if config.lowercase and config.symbols == "characters" else text
    return unicodedata.normalize("NFC" if config.composed else "NFD", text)


def count_tokens(symbols: str, special: SpecialTokens = PIPER_SPECIAL_TOKENS) -> int:
    bos, blank, eos = map(len, special)
    return sum(bos + blank + len(sentence) * (1 + blank) + eos for sentence in _sentences(symbols, special))


def _sentences(symbols: str, special: SpecialTokens) -> list[str]:
    """Split at line breaks. A voice without BOS and EOS was trained with a space between sentences instead."""
    return symbols.split("\n") if special[0] or special[2] else [symbols.replace("\n", " ")]


def script_of(letter: str) -> str:
    """The letter's writing system: LATIN, ARABIC, CJK and so on."""
    return unicodedata.name(letter, "UNKNOWN").split()[0]


def list_symbols(symbols: Iterable[str]) -> str:
    return shorten([f"{symbol!r} (U+{ord(symbol):04X})" for symbol in sorted(set(symbols))], limit=30)


@dataclass(frozen=True)
class Vocabulary:
    """A voice's symbols, speakers and languages. Checkpoints store these fields by name.

    A voice with a single unnamed speaker or language lists it as "".
    """

    symbols: dict[str, int]
    rows: int  # the size of the symbol embedding
    scripts: list[str]  # the writing systems of the training text; empty if unknown
    speakers: list[str]
    languages: list[str]
    usual_languages: list[str]  # each speaker's most frequent
    special_tokens: SpecialTokens = PIPER_SPECIAL_TOKENS  # BOS, blank and EOS
    dotless_i: list[str] = field(default_factory=list)  # the languages in which training gave I no dot
    cleaners: list[str] = field(default_factory=list)  # of an imported voice, by their names in cleaners.py
    default_speaker: str | None = None
    base_languages: list[str] = field(default_factory=list)  # no clip was in these, but the base spoke them
    phonemisers: dict[str, str] = field(default_factory=dict)  # by language, where it is not plain espeak

    def __post_init__(self) -> None:
        ids = [*self.symbols.values(), *(id for ids in self.special_tokens for id in ids)]
        if (
            len(self.special_tokens) != 3
            or max(map(len, self.special_tokens)) > 1
            or not all(0 <= id < self.rows for id in ids)
        ):
            raise ValueError("its symbols and special tokens do not fit its embedding")

    @staticmethod
    def of(clips: Iterable[Clip], table: Mapping[str, int] | None = None, rows: int = 0) -> "Vocabulary":
        """Collect the vocabulary of the clips. Symbols get their ids from `table`, and others the next ones."""
        symbols, letters = set[str](), set[str]()
        languages_of: dict[str, Counter[str]] = defaultdict(Counter)
        for clip in clips:
            symbols.update(clip.symbols)
            letters.update(clip.text)
            languages_of[clip.speaker][clip.language] += 1
        ordered = sorted(symbols - {"\n"})
        table = table or {}
        unused = count(max(table.values(), default=FIRST_SYMBOL - 1) + 1)
        ids = {symbol: table[symbol] if symbol in table else next(unused) for symbol in ordered}
        # Sort numeric names by value, so that speakers 0, 1, 2 ... get those ids.
        speakers = sorted(languages_of, key=lambda name: (0, len(name), name) if name.isdigit() else (1, 0, name))
        languages = sorted(set().union(*languages_of.values()))
        return Vocabulary(
            ids,
            max(rows, 1 + max(ids.values())),
            sorted({script_of(letter) for letter in letters if letter.isalpha()}),
            speakers,
            languages,
            [languages_of[speaker].most_common(1)[0][0] for speaker in speakers],
            dotless_i=list(filter(has_dotless_i, languages)),
        )

    def has_dotless_i(self, language: str) -> bool:
        """A language keeps the rule that the voice was trained with. Format version 1 gave every I a dot."""
        return language in self.dotless_i if language in self.languages else has_dotless_i(language)

    def ids(self, symbols: str) -> list[int]:
        (bos, blank, eos), ids = self.special_tokens, []
        for sentence in _sentences(symbols, self.special_tokens):
            ids += [*bos, *blank, *(id for symbol in sentence for id in (self.symbols[symbol], *blank)), *eos]
        return ids

    def upon(self, base: "Vocabulary") -> "Vocabulary":
        """This vocabulary, extended for fine-tuning: the base's symbols keep their ids, and new ones get unused ids."""
        symbols, used = dict(base.symbols), {*base.symbols.values(), *(id for ids in base.special_tokens for id in ids)}
        for symbol, own in self.symbols.items():
            if symbol not in symbols:
                symbols[symbol] = max(used) + 1 if own in used else own
                used.add(symbols[symbol])
        scripts = sorted({*self.scripts, *base.scripts})
        rows, dotless_i = max(base.rows, max(used) + 1), list(filter(base.has_dotless_i, self.languages))
        merged = replace(self, symbols=symbols, rows=rows, scripts=scripts, special_tokens=base.special_tokens)
        inherited = [*base.languages, *base.base_languages] if len(base.languages) == 1 else []
        base_languages = [code for code in inherited if code and code not in self.languages]
        merged = replace(merged, phonemisers=base.phonemisers | self.phonemisers)
        return replace(merged, dotless_i=dotless_i, cleaners=base.cleaners, base_languages=base_languages)

    def lacks(self, other: "Vocabulary") -> str:
        """Describe the symbols, speakers and languages that `other` has and this vocabulary does not."""
        missing = {
            "symbols": list_symbols(other.symbols.keys() - self.symbols.keys()),
            "speakers": shorten([repr(name) for name in other.speakers if name not in self.speakers]),
            "languages": shorten([repr(name) for name in other.languages if name not in self.languages]),
        }
        return "; ".join(f"{kind} {names}" for kind, names in missing.items() if names)
