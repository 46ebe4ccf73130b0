"""Rewriting text as it is spoken, for transcripts and synthesis alike: numbers, question marks and stress marks.

wetext reads English and Chinese numbers. In English it gets only each number and the word after it, since on whole
sentences it drops commas and fails on unusual characters. `ENGLISH_FORMS` rewrites what it would misread.
"""
# ruff: noqa: RUF001

import re
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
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
UNITS = {"m": "meters", "m²": "square meters", "V": "volts", "W": "watts"}
NUMBER_AND_UNIT = re.compile(
    r"(?<![\w$£€¥])-?[$£€¥]?\d(?:[A-Za-z\d%°]|[.,:/-](?=\d)|/(?=[a-z]))*"
    r"(?: (?!may\b|march\b)°?[A-Za-z]+(?:/[a-z]+)?\b(?![\u2019'-]))?",
    re.ASCII,
)
AMBIGUOUS = r"(?<![\d/])(?!1/2\b|[12]/3\b|[13]/4\b|[1357]/8\b)\d+/\d+(?![\d/])|(?<![$£€\d.])[\d.]+m\b"  # 9/11 and 100m
TELEPHONE = r"(?<![\w.,:-])(?!\d\d0-[1-9]\d\d0)\d{3}-\d{4}(?![\d-])"  # but 500-1000 is a range
COUNT = r"(?!19|20)(\d)(\d{3})(?= (?:people|(?!\w+wards)[a-z]{3,}s)\b)"  # four digits before a plural, unless a year
AMOUNT = r"\d(?:[\d.,]*\d)?"
ACUTE, GRAVE, CYRILLIC_VOWELS = "\u0301", "\u0300", "аеёиоуыэюяіїє"
LATIN_ACUTES = {ord(latin): own + ACUTE for latin, own in zip("áéóý", "аеоу", strict=True)}
QUESTION_MARKS = dict.fromkeys(map(ord, "\uff1f\ufe56\u203d\u2048\u2049"), "? ")  # espeak takes these for statements


def _date(month: str, day: str) -> tuple[str, str]:
    suffix = "th" if 10 < int(day) < 14 else {"1": "st", "2": "nd", "3": "rd"}.get(day[-1], "th")
    return next(name for name in MONTHS if name[:3] == month[:3]), f"{int(day)}{suffix}"


def _price(found: re.Match[str]) -> str:
    sign, whole, cents = found[1], found[2], int(found[3])
    unit = ("penny", "pence") if sign == "£" else ("cent", "cents")
    parts = [f"{sign}{whole}"] * (whole != "0" or not cents) + [f"{cents} {unit[cents > 1]}"] * (cents > 0)
    return " and ".join(parts)


def _day_of_month(found: re.Match[str]) -> str:
    month, day = _date(found[3], found[2])
    return f"{found[1] or 'the '}{day} of {month}"


ENGLISH_FORMS: dict[str, str | Callable[[re.Match[str]], str]] = {
    **{rf"\b{short}\.(?= [A-Z])": word for short, word in re.findall(r"(\w+)=(\w+)", TITLES)},
    r"\bvs\b\.?": "versus",
    r"\bapprox\.": "approximately",
    r"\bFig\. (?=\d)": "Figure ",
    r"(?:\bNo\. |#)(?=\d)": "number ",
    "\u2212(?=\\d)": "-",
    r"(?<=\d) ?([ap])\.m(?:\.(?= [a-z\d]| [A-Z]{2}| [A-Z][a-z]+day|[,;:?!]))?": r" \1m",
    # Prices
    rf"\b({AMOUNT}) ?([£€])(?!\d)": r"\2\1",
    rf"([$£€])({AMOUNT})[-\u2013]\1?({AMOUNT})": r"\2 to \1\3",
    r"([$£€])(\d+(?:\.\d+)?)[kK]\b": lambda found: f"{found[1]}{float(found[2]) * 1000:,.0f}",
    rf"([$£€]{AMOUNT}) (?i:(bn|(?:[mb]|tr)illion))\b": lambda found: f"{found[1].replace(',', '')} {found[2].lower()}",
    rf"([$£€]{AMOUNT})/(?=[a-z])": r"\1 per ",
    r"([$£€])(\d[\d,]*)\.(\d\d)\b(?! (?:bn|(?:[mb]|tr)illion))": _price,
    # Telephone numbers, ranges and fractions
    TELEPHONE: lambda found: " ".join(found[0].replace("-", ",")).replace(" ,", ","),
    r"(?<![\w.,:-])(\d[\d.,:]*%?)[-\u2013](?=\d[\d.,:]*(?![\d-]))": r"\1 to ",
    r"\b24/7\b": "24 7",
    r"(?<=\d) (?=[1-7]/[2348]\b)": " and ",
    # Dates
    rf"\b{MONTH} (\d\d?)(?:st|nd|rd|th)?\b(?![.,:]\d)": lambda found: " ".join(_date(found[1], found[2])),
    rf"\b((?i:the|an?|its|their) )?(\d\d?)(?:st|nd|rd|th)? {MONTH}": _day_of_month,
    r"\b(\d\d|\d{4})(?<=0)s\b": lambda found: re.sub("y$", "ie", _english_number(found[1])) + "s",
    rf"(?i)(?<![\w.,$£€])(?<!\bin )(?<!\bby )(?<!the )(?<!nce ){COUNT}": r"\1,\2",
    # Units
    r"(?<=\d)['\u2019](\d\d?)[\"\u201d]": r" foot \1",
    r"(?<=\d) (m²|[mVW]\b)(?!/)": lambda found: f" {UNITS[found[1]]}",
}


def normalise(text: str, language: str, for_phonemes: bool) -> str:
    """Rewrite tidy text, outside its [[ ]]. A voice of characters learns the marks as they are written."""
    family, parts = language_family(language), re.split(RAW_PHONEMES, text)
    rewrite = partial(_normalise, family=family, for_phonemes=for_phonemes)
    return "".join(f"[[{part}]]" if index % 2 else rewrite(part) for index, part in enumerate(parts))


def _normalise(text: str, family: str, for_phonemes: bool) -> str:
    if for_phonemes:
        text = _with_stress(with_question_marks(text, family), family)
    elif not find_spec("wetext"):  # a voice of characters needs no extra. Its digits are then reported
        return text
    if family == "en":
        if for_phonemes and text.isupper() and len(text.split()) > 2:  # espeak would spell out IT and US
            text = re.sub(r"\b(?![IVX]{2,}\b)\w+", lambda word: word[0].lower(), text)
        for pattern, replacement in ENGLISH_FORMS.items():
            text = re.sub(pattern, replacement, text)
        return NUMBER_AND_UNIT.sub(_number_in_sentence, text)
    return _in_words(text, "zh") if family == "zh" and re.search(r"\d", text) else text


def with_question_marks(text: str, family: str) -> str:
    if family in ("el", "grc"):
        text = text.replace(";", "?")
    text = re.sub(r"\u055e([^\u0589:.?]*)[\u0589:.?]?", r"\1?", text)  # Armenian puts its mark within a word
    return text.translate(QUESTION_MARKS)


def vowels_of(family: str) -> str:
    return CYRILLIC_VOWELS + "ъ" * (family == "bg")


def _with_stress(text: str, family: str) -> str:
    """Write a Cyrillic vowel's stress as espeak takes it. People also mark it by +, a capital or an apostrophe."""
    if family == "mk":  # its two letters with a grave only tell words apart in writing, and espeak lacks them
        return text.translate(str.maketrans("ѐѝЀЍ", "еиЕИ"))
    if family not in ("ru", "uk", "be", "bg"):
        return text
    text = re.sub(r"\w*[а-я]\w*", lambda word: word[0].translate(LATIN_ACUTES), text)
    letter, vowel = "[а-яёіїєўґА-ЯЁІЇЄЎҐ]", f"[{vowels_of(family)}]"
    text = re.sub(rf"\+((?i:{vowel}))", rf"\1{ACUTE}", text)
    capital = rf"(?<={letter})(?<![А-Я]{{2}}){vowel.upper()}(?![А-Я])"
    text = re.sub(r"\w+", lambda word: word[0] if word[0].isupper() else _lowered(capital, word[0]), text)
    if family in ("ru", "bg"):  # in the other two the apostrophe is a letter
        text = re.sub(rf"(?<={letter})['`]({vowel})", rf"\1{ACUTE}", text)
        text = re.sub(rf"({vowel})['`](?=[а-я])", rf"\1{ACUTE}", text)
    return text.replace(ACUTE, GRAVE) if family == "bg" else text.replace(GRAVE, ACUTE)


def _lowered(capital: str, word: str) -> str:
    return re.sub(capital, lambda found: found[0].lower() + ACUTE, word)


def _number_in_sentence(found: re.Match[str]) -> str:
    """espeak ends a sentence at a full stop only if no small letter follows."""
    words = found[0] if re.match(AMBIGUOUS, found[0]) else _english_number(found[0])
    return words[0].upper() + words[1:] if found.string.endswith(". ", 0, found.start()) else words


def _english_number(written: str) -> str:
    words = re.sub("^thousand", "one thousand", _in_words(written, "en"))
    if re.match("(dollar|pound|euro|yen) ", words):  # it did not recognise the price
        return written
    return words.replace("teen zero ", "teen oh ")


def _in_words(text: str, language: str) -> str:
    try:
        return str(_wetext(language).normalize(text))
    except AssertionError:  # it has no rule for this text, which `misreadings` then judges
        return text


@cache
def _wetext(language: str) -> Any:
    return extra("wetext", "phonemes").Normalizer(lang=language, operator="tn")
