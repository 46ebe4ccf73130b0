"""Finding text that a voice would read otherwise than its writer meant."""
# ruff: noqa: RUF001

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from importlib.util import find_spec

from tenuto.data.clips.corpus import Clip
from tenuto.data.text.espeak import RAW_PHONEMES, phonemise
from tenuto.data.text.normalising import ACUTE, GRAVE, vowels_of
from tenuto.data.text.vocabulary import language_family
from tenuto.runtime.messages import TenutoError, extra, note, shorten, warn

NUMBER = r"\d+(?:[.,]\d+)*"
PATTERNS = {
    "a price": rf"[$£€¥₹] ?{NUMBER}|\d+[.,]\d\d ?[$£€]",  # "dollar four point five zero"
    "a time": r"\d\d?[:h]\d\d",  # "seven zero zero"
    "a date or a fraction": r"\d+(?:/\d+)+|\d\d?\.\d\d?\.\d{4}",  # "three slash four"
    "a unit": rf"{NUMBER} ?(?:°[CF]|(?:[kcm]?m|[km]g|ml|kWh?|км|кг|см|руб|гг?)\b)",  # "five kay em"
    "a Roman numeral": r"\b[IVX]{2,5}e?\b",  # "roman eight"
    "an ordinal": r"\d+(?:\.?[ºª]|-[а-я]{1,2}\b|°(?= [a-z]{3}))",
}
# These languages write an ordinal as "3.". Before a capital, espeak reads a cardinal and ends the sentence.
DOTTED_ORDINALS = ("bs", "cs", "da", "de", "et", "fi", "hr", "hu", "is", "lb", "lv", "no", "pl", "sk", "sl", "sr", "tr")
MIN_SAMPLE, MAX_SAMPLE = 300, 10_000  # characters from which a language is found
LANGUAGE_MARGIN = 1.08  # on the log-likelihood. Dutch text is 1.15 times as unlikely in Afrikaans as in Dutch


def misreadings(text: str, language: str) -> dict[str, str]:
    """The parts of normalised text that espeak is likely to misread, and what each of them is."""
    found = dict.fromkeys(re.findall(r"\]\]['\u2019]\w+", text), "an ending outside the brackets")
    text = re.sub(RAW_PHONEMES, " ", text)
    family = language_family(language)
    for before, after in re.findall(rf"(\w*[{vowels_of(family)}])[{ACUTE}{GRAVE}](\w*)", text.lower()):
        word = before + (GRAVE if family == "bg" else ACUTE) + after
        if _stressed_syllable(phonemise(word, language)) != len(re.findall(f"[{vowels_of(family)}]", before)):
            found[unicodedata.normalize("NFC", word)] = "a stress mark that it does not follow"
    for kind, pattern in PATTERNS.items():
        if kind != "a Roman numeral" or family not in ("es", "pt"):
            found |= dict.fromkeys(re.findall(pattern, text), kind)
    if family in DOTTED_ORDINALS:
        for number, letter in re.findall(r"(?<![\w.,:])(\d\d?\.) (?=(\w))", text):
            if not letter.islower():
                found[number] = "an ordinal"
    return found


def describe_misreadings(found: dict[str, str]) -> str:
    parts = shorten([f"{written} ({kind})" for written, kind in found.items()])
    return f"espeak would misread {parts}. Write that in words as it is spoken, or give its phonemes in [[ ]]"


def _stressed_syllable(phonemes: str) -> int:
    return 1 + len(re.findall("[aeiouyæɐɑɔəɛɨɪɵʊʌɤ]", phonemes.split("\u02c8")[0]))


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
