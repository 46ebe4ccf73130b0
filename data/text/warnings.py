"""Finding text that a voice will read otherwise than its writer meant. Nothing here rewrites the text."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache
from importlib.util import find_spec
from itertools import pairwise

from tenuto.data.clips.corpus import Clip
from tenuto.data.text.phonemes import RAW_PHONEMES, phonemise
from tenuto.data.text.vocabulary import language_family
from tenuto.runtime.messages import TenutoError, extra, note, shorten, warn

NUMBER = r"\d+(?:[.,]\d+)*"
PATTERNS = {
    "a price": rf"[$£€¥₹] ?{NUMBER}|\b\d+[.,]\d\d ?[$£€]",  # "dollar four point five zero"
    "a time": r"\b\d\d?:\d\d\b",  # "seven zero zero"
    "a date or a fraction": r"\b\d+(?:/\d+)+\b",  # "three slash four"
    "a Roman numeral": r"\b[IVX]{2,5}\b",  # "roman eight"
}
# These languages write an ordinal as "3.". Before a capital, espeak reads a cardinal and ends the sentence.
DOTTED_ORDINALS = ("bs", "cs", "da", "de", "et", "fi", "hr", "hu", "is", "lb", "lv", "no", "pl", "sk", "sl", "sr", "tr")
SHORT_LINE = 45  # characters. A longer line without a final mark is taken for wrapped prose
MIN_SAMPLE, MAX_SAMPLE = 300, 10_000  # characters from which a language is found
LANGUAGE_MARGIN = 1.08  # on the log-likelihood. Dutch text is 1.15 times as unlikely in Afrikaans as in Dutch


def misreadings(text: str, language: str) -> dict[str, str]:
    """The parts of the text that espeak is likely to misread, and what each of them is."""
    found = dict.fromkeys(re.findall(r"\]\]['\u2019]\w+", text), "an ending outside the brackets")
    text = re.sub(RAW_PHONEMES, " ", text)
    for word in re.findall(r"\b[A-Z]{2,}\b", text):
        if _depends_on_case(word, language):
            found[word] = "in capitals"
    for kind, pattern in PATTERNS.items():
        found |= dict.fromkeys(re.findall(pattern, text), kind)
    if language_family(language) in DOTTED_ORDINALS:
        for number, letter in re.findall(r"(?<![\w.,:])(\d\d?\.) (?=(\w))", text):
            if not letter.islower():
                found[number] = "an ordinal"
    return found


def describe_misreadings(found: dict[str, str]) -> str:
    parts = shorten([f"{written} ({kind})" for written, kind in found.items()])
    return f"espeak may misread {parts}. Write such text in plain words, as it is spoken"


@lru_cache(4096)
def _depends_on_case(word: str, language: str) -> bool:
    """espeak spells out IT and US, which may be meant as words. It reads NOT and BBC alike in either case."""
    try:
        upper, lower = (re.sub("[\u02c8\u02cc]", "", phonemise(each, language)) for each in (word, word.lower()))
    except TenutoError:  # `check` may lack espeak or the language
        return True
    return upper != lower


def lines_without_a_mark(text: str) -> list[str]:
    """Headings and the items of lists. A line break alone makes no pause, since prose may be wrapped."""
    found = []
    for line, following in pairwise(map(str.strip, text.splitlines())):
        if following and line[-1:].isalnum() and len(line) < SHORT_LINE:
            found.append(repr(line))
    return found


def check_languages(clips: Iterable[Clip], named: Collection[str] | None) -> None:
    """Refuse transcripts that are clearly in another language than the one they are given. This needs py3langid.

    The identifier can be wrong, so there is only a warning for the languages that the command line has `named`, or
    for all if that is None.
    """
    samples: dict[str, str] = defaultdict(str)
    for clip in clips:
        if len(samples[clip.language]) < MAX_SAMPLE:
            samples[clip.language] += f" {clip.text.lower()}"
    samples = {language: sample for language, sample in samples.items() if len(sample) >= MIN_SAMPLE}
    if not samples or not find_spec("py3langid"):
        return
    library = extra("py3langid.langid", "phonemes")
    identifier = library.LanguageIdentifier.from_model_file(library.MODEL_FILE)  # it is freed on return
    for language, sample in samples.items():
        ranking = identifier.rank(sample)
        best, best_score = ranking[0]
        if not language:
            note(f"The transcripts name no language, and seem to be in {best}. Write --data PATH,language={best}.")
        elif dict(ranking).get(language_family(language), best_score) < LANGUAGE_MARGIN * best_score:
            problem = f"The transcripts are read as {language}, but seem to be in {best}."
            cure = f"Write --data PATH,language={best}, and take a base in that language or train vits_quick."
            if named is not None and language_family(language) not in named:
                raise TenutoError(f"{problem} {cure} If {language} is right, write --data PATH,language={language}.")
            warn(f"{problem} If so, the voice will not be understood. {cure}")
