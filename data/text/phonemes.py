"""Which phonemiser reads each language. Except for Mandarin's, they are those of Piper's runtime."""

import re
import textwrap
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from typing import Any

from tenuto.data.cache import Cache
from tenuto.data.text import espeak
from tenuto.data.text.espeak import RAW_PHONEMES, espeak_voice
from tenuto.data.text.vocabulary import TextError, Vocabulary, script_of
from tenuto.runtime.messages import TenutoError, extra

CACHE_VERSION = 4  # raise it when `phonemise` changes its results or refuses more
# In these languages espeak loses vowels or tones. "arabic" adds the vowel marks first, and the others replace espeak.
PHONEMISERS = {"ar": "arabic", "cmn": "pinyin", "he": "hebrew", "ja": "japanese", "th": "thai"}
SCRIPTS = {"pinyin": "CJK", "hebrew": "HEBREW", "thai": "THAI"}  # each of these phonemisers drops any other letters
# In these espeak 1.52 spells out usual letters, has no dictionary or crashes. tests/data/test_phonemisers.py tries all.
UNREADABLE = ("chr", "fo", "gn", "hak", "kaa", "kok", "mto", "my", "or", "piqd", "ps", "shn", "xex")
PINYIN_MARKS = dict(zip("。？！，、—…：；.?!,:; ", ".?!,,,,:;.?!,:; ", strict=True))  # noqa: RUF001
ARABIC_VOWEL = re.compile("[\u0621-\u064a][\u064b-\u0650]")  # a letter with its short vowel
HEBREW_POINT = re.compile("[\u05b0-\u05bc\u05c1\u05c2]")


def phonemiser_of(language: str, vocabulary: Vocabulary | None = None) -> str:
    """A voice keeps the phonemiser that it learnt a language with."""
    if not language:
        raise TenutoError("espeak needs a language. Set text.language=en-us, or write --data PATH,language=en-us.")
    if vocabulary and language in (*vocabulary.languages, *vocabulary.base_languages):
        return vocabulary.phonemisers.get(language, "espeak")
    if (voice := espeak_voice(language).split("-")[0]) in UNREADABLE:
        raise TenutoError(
            f"espeak cannot read the language {language}. Train with text.symbols=characters, or give the phonemes "
            "yourself with text.symbols=phonemes."
        )
    return PHONEMISERS.get(voice, "espeak")


def unreadable(text: str, language: str, phonemiser: str) -> dict[str, str]:
    """The words that would be spelt out or dropped, each with a message that gives the cure."""
    if phonemiser in ("espeak", "arabic"):
        return espeak.spelt_out(text, language)
    text, found = re.sub(f"{RAW_PHONEMES}|\u3007", " ", text), {}  # Unicode does not name the Chinese zero CJK
    if script := SCRIPTS.get(phonemiser):
        is_read = str.isdigit if phonemiser == "thai" else str.isspace  # only Thai's phonemiser reads numbers
        others = (each if each.isalnum() and script_of(each) != script and not is_read(each) else " " for each in text)
        for word in "".join(others).split():
            found[word] = f"{word[:40]!r} cannot be read in {language}, so write it in that language's own letters"
    if phonemiser == "hebrew" and HEBREW_POINT.search(text):
        for word in re.findall(r"(?<![\u05b0-\u05ea])[\u05d0-\u05ea]{2,}(?![\u05b0-\u05ea])", text):
            found[word] = f"{word!r} has no vowel points, though other words do. Give points to all words or to none"
    return found


def phonemise(text: str, language: str, phonemiser: str = "espeak") -> str:
    """The phonemes of the text, one sentence a line. Text in [[double brackets]] is passed through as phonemes."""
    if reasons := list(unreadable(text, language, phonemiser).values()):
        raise TextError(reasons[0])
    if phonemiser == "espeak":
        return espeak.phonemise(text, language)
    parts = re.split(RAW_PHONEMES, text)
    if phonemiser == "arabic":
        marked = (f"[[{part}]]" if index % 2 else _with_vowels(part) for index, part in enumerate(parts))
        return espeak.phonemise(" ".join(marked), language)
    return "".join(part.strip() if index % 2 else _read(part, phonemiser) for index, part in enumerate(parts))


def _with_vowels(text: str) -> str:
    """Piper's model may replace a vowel that is written. Such a word stays as it is written."""
    written, marked = text.split(), add_arabic_vowels(text).split()
    if len(written) != len(marked):
        return " ".join(marked)
    vowels, pairs = ARABIC_VOWEL.findall, zip(written, marked, strict=True)
    return " ".join(new if set(vowels(old)) <= set(vowels(new.replace("\u0651", ""))) else old for old, new in pairs)


def add_arabic_vowels(text: str) -> str:
    return " ".join(map(_piper_model("arabic"), textwrap.wrap(text, 10_000)))  # Piper's model takes 12,000 letters


def _read(text: str, phonemiser: str) -> str:
    if phonemiser == "pinyin":
        return _pinyin(text)
    return "\n".join(map("".join, _piper_model(phonemiser).phonemize(text))) if text.strip() else ""


@cache
def _piper_model(phonemiser: str) -> Any:
    if phonemiser == "arabic":
        return extra("piper.tashkeel", "phonemes").TashkeelDiacritizer()
    if library := {"japanese": "pyopenjtalk", "thai": "tltk"}.get(phonemiser):
        extra(library, phonemiser)
    return getattr(extra(f"piper.phonemize_{phonemiser}", "phonemes"), f"{phonemiser.title()}Phonemizer")()


def _pinyin(text: str) -> str:
    """Each syllable's letters and the digit of its tone.

    Piper finds the same syllables with g2pW, a network that it downloads. A dictionary is used here instead, so the
    two may differ on a character with several readings.
    """
    library = extra("pypinyin", "phonemes")
    syllables = library.lazy_pinyin(
        text,
        library.Style.TONE3,
        errors=lambda others: "".join(PINYIN_MARKS.get(each, "") for each in others),
        neutral_tone_with_five=True,
    )
    return re.sub(r"([.?!]+) *", "\\1\n", "".join(syllables)).strip()


def remembering(cache: Cache) -> Callable[[str, str, str], str]:
    """`phonemise`, with its results kept in `cache`."""
    extra("piper", "phonemes")
    release = version("piper-tts")

    def remembered(text: str, language: str, phonemiser: str) -> str:
        if (symbols := cache.get(key := f"{CACHE_VERSION}\0{release}\0{phonemiser}\0{language}\0{text}")) is None:
            cache.put(key, symbols := phonemise(text, language, phonemiser))
        return symbols

    return remembered
