"""Rewriting text as it is spoken, for transcripts and synthesis alike: numbers, question marks and stress marks.

wetext reads English and Chinese numbers. In English it gets only each number and the word after it, since on whole
sentences it drops commas and fails on unusual characters. `ENGLISH_FORMS` rewrites what it would misread.
"""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from tenuto.data.text.espeak import RAW_PHONEMES
from tenuto.data.text.vocabulary import language_family
from tenuto.runtime.messages import extra

MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
MONTH = rf"({'|'.join(MONTHS)}|(?:Jan|Feb|Mar|Apr|Aug|Sept?|Oct|Nov|Dec)\.)"
TITLES = (
    "Gov=Governor Sen=Senator Rep=Representative Prof=Professor Gen=General Lt=Lieutenant Col=Colonel Sgt=Sergeant "
    "Capt=Captain Rev=Reverend Mt=Mount Ms=Miz"
)
NUMBER_AND_UNIT = re.compile(
    r"(?<![\w$£€¥])-?[$£€¥]?[A-Za-z]*\d(?:[A-Za-z\d%°]|[.,:/-](?=\d)|/(?=[a-z]))*"
    r"(?: (?!may\b|march\b)°?[A-Za-z]+(?:/[a-z]+)?\b(?![\u2019'-]))?",
    re.ASCII,
)
ACUTE, GRAVE, CYRILLIC_VOWELS = "\u0301", "\u0300", "аеёиоуыэюяіїєъ"
QUESTION_MARKS = dict.fromkeys(map(ord, "\uff1f\ufe56\u203d\u2048\u2049"), "? ")  # espeak takes these for statements


def _date(month: str, day: str) -> tuple[str, str]:
    suffix = "th" if 10 < int(day) < 14 else {"1": "st", "2": "nd", "3": "rd"}.get(day[-1], "th")
    return next(name for name in MONTHS if name[:3] == month[:3]), f"{int(day)}{suffix}"


def _price(found: re.Match[str]) -> str:
    sign, whole, cents = found[1], found[2], int(found[3])
    unit = ("penny", "pence") if sign == "£" else ("cent", "cents")
    parts = [f"{sign}{whole}"] * (whole != "0" or not cents) + [f"{cents} {unit[cents > 1]}"] * (cents > 0)
    return " and ".join(parts)


ENGLISH_FORMS: dict[str, str | Callable[[re.Match[str]], str]] = {
    **{rf"\b{short}\.(?= [A-Z])": word for short, word in re.findall(r"(\w+)=(\w+)", TITLES)},
    r"\bvs\b\.?": "versus",
    r"\bapprox\.": "approximately",
    r"(?:\bNo\. |#)(?=\d)": "number ",
    "\u2212(?=\\d)": "-",
    r"(?<=\d) ?([ap])\.m(?:\.(?= [a-z\d]|[,;:?!]))?": r" \1m",
    r"\b(\d+(?:\.\d+)?) ?([£€])": r"\2\1",
    r"(?<![\w.,:-])(?!\d{3}-\d{4}\b)([$£€]?\d[\d.,:]*%?)[-\u2013](?=[$£€]?\d[\d.,:]*(?![\d-]))": r"\1 to ",
    r"([$£€])(\d[\d,]*)\.(\d\d)\b(?! (?:[mb]|tr)illion)": _price,
    rf"\b{MONTH} (\d\d?)(?:st|nd|rd|th)?\b(?![.,:]\d)": lambda found: " ".join(_date(found[1], found[2])),
    rf"\b(?:the )?(\d\d?)(?:st|nd|rd|th)? {MONTH}": lambda found: "the {1} of {0}".format(*_date(found[2], found[1])),
    r"\b(\d\d|\d{4})(?<=0)s\b": lambda found: re.sub("y$", "ie", _english_number(found[1])) + "s",
    r"(?<=\d) ([mVW])\b(?!/)": lambda found: {"m": " meters", "V": " volts", "W": " watts"}[found[1]],
}


def normalise(text: str, language: str, for_phonemes: bool) -> str:
    """Rewrite tidy text, outside its [[ ]]. A voice of characters learns the marks as they are written."""
    family, parts = language_family(language), re.split(RAW_PHONEMES, text)
    rewrite = partial(_normalise, family=family, for_phonemes=for_phonemes)
    return "".join(f"[[{part}]]" if index % 2 else rewrite(part) for index, part in enumerate(parts))


def _normalise(text: str, family: str, for_phonemes: bool) -> str:
    if for_phonemes:
        text = _with_stress(with_question_marks(text, family), family)
        if text.isupper() and len(text.split()) > 2:  # espeak would spell out IT and US
            text = text.lower()
    if family == "en":
        for pattern, replacement in ENGLISH_FORMS.items():
            text = re.sub(pattern, replacement, text)
        return NUMBER_AND_UNIT.sub(_number_in_sentence, text)
    return _in_words(text, "zh") if family == "zh" and re.search(r"\d", text) else text


def with_question_marks(text: str, family: str) -> str:
    if family in ("el", "grc"):
        text = text.replace(";", "?")
    text = re.sub(r"\u055e([^\u0589:.?]*)[\u0589:.?]?", r"\1?", text)  # Armenian puts its mark within a word
    return text.translate(QUESTION_MARKS)


def _with_stress(text: str, family: str) -> str:
    """Write a Cyrillic vowel's stress as espeak takes it. People also mark it by +, a capital or an apostrophe."""
    if family not in ("ru", "uk", "be", "bg"):
        return text
    letter, vowel = "[а-яёіїєўґА-ЯЁІЇЄЎҐ]", f"[{CYRILLIC_VOWELS}]"  # noqa: RUF001
    text = re.sub(rf"\+((?i:{vowel}))", rf"\1{ACUTE}", text)
    capital = rf"(?<={letter})(?<![А-Я]{{2}}){vowel.upper()}(?![А-Я])"  # noqa: RUF001
    text = re.sub(r"\w+", lambda word: word[0] if word[0].isupper() else _lowered(capital, word[0]), text)
    if family in ("ru", "bg"):  # in the other two the apostrophe is a letter
        text = re.sub(rf"(?<={letter})['`]({vowel})", rf"\1{ACUTE}", text)
        text = re.sub(rf"({vowel})['`](?=[а-я])", rf"\1{ACUTE}", text)  # noqa: RUF001
    return text.replace(ACUTE, GRAVE) if family == "bg" else text.replace(GRAVE, ACUTE)


def _lowered(capital: str, word: str) -> str:
    return re.sub(capital, lambda found: found[0].lower() + ACUTE, word)


def _number_in_sentence(found: re.Match[str]) -> str:
    """espeak ends a sentence at a full stop only if no small letter follows."""
    words = _english_number(found[0])
    return words[0].upper() + words[1:] if found.string.endswith(". ", 0, found.start()) else words


def _english_number(written: str) -> str:
    return re.sub("^thousand", "one thousand", _in_words(written, "en"))


def _in_words(text: str, language: str) -> str:
    try:
        return str(_wetext(language).normalize(text))
    except AssertionError:  # it has no rule for this text, which `misreadings` then judges
        return text


@cache
def _wetext(language: str) -> Any:
    return extra("wetext", "phonemes").Normalizer(lang=language, operator="tn")
