"""Phonemising with espeak-ng. It is called through piper-tts, because other builds of it give other phonemes."""

import re
import threading
import unicodedata
from functools import cache
from importlib import import_module
from typing import Any

import langcodes

from tenuto.data.text.vocabulary import script_of, standard_code
from tenuto.runtime.messages import TenutoError, extra

PIPER_ROWS = 256
RAW_PHONEMES = r"\[\[(.*?)\]\]"
PAUSE = ", "  # stands for a mark that ends a clause and has no id, such as an ellipsis or a Chinese comma
DASH = re.compile(r"(?<=\w) ?(?:\u2014|--) ?(?=\w)")  # espeak pauses at a dash only if it is long and between spaces
APOSTROPHES = str.maketrans("\u02bb\u02bc", "''")  # letters in a few alphabets, which espeak would say the name of
SPOKEN_MARKS = "#%&*-/@\\\u00a7\u2030"  # punctuation that espeak reads as a word
# How keyboards and dictionaries write IPA, and how espeak does. The last two are tie bars.
ESPEAK_SPELLING = str.maketrans(
    {"g": "ɡ", "'": "ˈ", "’": "ˈ", ":": "ː", "ʤ": "dʒ", "ʧ": "tʃ", "ʣ": "dz", "ʦ": "ts", "\u0361": "", "\u035c": ""}  # noqa: RUF001
)
OWN_SPELLING = ("crh", "en-gb-scotland", "lb", "mto", "rup")  # espeak itself writes some of those in these languages
# The standard codes that differ from espeak's name for the voice.
VOICE_NAMES = {"en-gb": "en", "pt-pt": "pt", "zh": "cmn", "zh-tw": "cmn", "zh-hk": "yue", "no": "nb"}
# IPA's own letters and marks. Schwa is left out here, since some alphabets have it.
IPA = re.compile("[\u0250-\u0258\u025a-\u02b8\u02c8\u02cc\u02d0\u02d1\u02de-\u02e4]")
READ_ONLY_IN = {  # espeak 1.52 reads these scripts in these languages. In all others it says the letters' names
    **dict.fromkeys(("IPA", "KHMER", "LAO", "TIBETAN"), ""),
    **dict.fromkeys(("HIRAGANA", "KATAKANA"), "ja"),
    "ARABIC": "ar fa ps sd ug ur",
    "CJK": "cmn yue",
    "CYRILLIC": "ab ba be bg bs cv hr ka kk ky lfn ltg lv mk mn nog ru sr tt uk uz",
    "ETHIOPIC": "am ti",
    "GREEK": "el grc",
    "HEBREW": "he",
    "MYANMAR": "my shn",
    "ORIYA": "or",
    "SCHWA": "az crh kk tk tt ug uz",
    "TELUGU": "te",
    "THAI": "th",
}


@cache
def _espeak() -> Any:
    """Initialise espeak, and return the lock that guards its global state.

    Initialising espeak a second time frees tables that are still in use, so this is shared with Piper's own module.
    """
    shared, name = vars(extra("piper.voice", "phonemes")), "_ESPEAK_PHONEMIZER"
    shared[name] = shared.get(name) or import_module("piper.phonemize_espeak").EspeakPhonemizer()
    return shared.setdefault(f"{name}_LOCK", threading.Lock())


def piper_table() -> dict[str, int]:
    """Piper's id for each phoneme, without its BOS, blank and EOS."""
    _espeak()
    from piper.phoneme_ids import DEFAULT_PHONEME_ID_MAP

    return {symbol: ids[0] for symbol, ids in DEFAULT_PHONEME_ID_MAP.items() if symbol not in ("_", "^", "$")}


@cache
def espeak_voice(language: str) -> str:
    """espeak's name for the language: its own for en-us, and the nearest for de_DE, en_AU, es_MX, zh or no."""
    _espeak()
    files = (import_module("piper.phonemize_espeak").ESPEAK_DATA_DIR / "lang").rglob("*")
    names = sorted((file.name.lower() for file in files if file.is_file()), key=lambda name: (len(name), name))
    voices, code = VOICE_NAMES | {name: name for name in names}, standard_code(language)
    if language in voices or code in voices or not langcodes.tag_is_valid(code):
        return voices.get(language) or voices.get(code, language)
    regional = langcodes.closest_supported_match(code, list(filter(langcodes.tag_is_valid, voices)), max_distance=5)
    return voices.get(regional or code.split("-")[0], language)


def spelt_out(text: str, language: str) -> dict[str, str]:
    """The words that espeak would spell letter by letter, each with a message that gives the cure."""
    found = {}
    for word in () if text.isascii() else re.sub(RAW_PHONEMES, " ", text).split():
        voice = espeak_voice(language).split("-")[0]
        scripts = ["SCHWA" if letter == "\u0259" else script_of(letter) for letter in word if letter.isalpha()]
        for script in ["IPA"] if IPA.search(word) else scripts:
            is_symbol = script == "GREEK" and scripts.count(script) == 1  # "pi" is the right reading
            if voice not in READ_ONLY_IN.get(script, voice).split() and not is_symbol:
                if script in ("IPA", "SCHWA"):
                    cure = "it is IPA, so put it in [[double brackets]], or train with text.symbols=phonemes"
                elif script == "CJK" and voice == "ja":
                    cure = "it cannot read kanji, so write them in kana"
                else:
                    cure = f"it does not read {script} letters in {language}, so transliterate or correct the language"
                found[word] = f"espeak would spell out {word[:40]!r}: {cure}"
    return found


def phonemise(text: str, language: str) -> str:
    """The phonemes of the text, one sentence a line. Text in [[double brackets]] is passed through as phonemes."""
    voice, parts = espeak_voice(language), re.split(RAW_PHONEMES, text)
    spelling = {} if voice in OWN_SPELLING else ESPEAK_SPELLING
    spoken = ""
    try:
        for index, part in enumerate(parts):
            if index % 2:
                spoken += unicodedata.normalize("NFD", part.strip()).translate(spelling)
            else:
                spoken += _read_beside_phonemes(part, voice, follows=index > 0, precedes=index < len(parts) - 1)
    except RuntimeError:
        raise TenutoError(f"espeak has no language {language!r}. Give a code such as en-us, de or pt_BR.") from None
    return "\n".join(filter(None, spoken.split("\n")))


def _clauses(text: str, voice: str) -> list[tuple[str, str]]:
    """Each clause's phonemes, and what follows them: a mark, and then a space or a line break."""
    with _espeak():
        bridge = import_module("piper.espeakbridge")
        bridge.set_voice(voice)
        text = text.translate(APOSTROPHES) if voice in ("be", "uk", "uz") else text
        found = bridge.get_phonemes(DASH.sub(" \u2014 ", text))
    clauses = []
    for phonemes, mark, ends_sentence in found:
        phonemes = re.sub(r"\([^)]+\)", "", phonemes)  # espeak notes each change of language, as in "(en)"
        if ends_sentence:
            ending = f"{mark}\n"
        elif mark:
            ending = f"{mark} "
        else:
            ending = PAUSE if phonemes else ""
        clauses.append((unicodedata.normalize("NFD", phonemes), ending))
    return clauses


def _read_beside_phonemes(text: str, voice: str, follows: bool, precedes: bool) -> str:
    """Read text that `follows` or `precedes` a [[ ]] block.

    espeak drops a mark with no word before it, or says its name. So the marks next to a block are read apart.
    """
    marks = "".join(filter(_is_silent, set(text)))
    rest = text.lstrip(marks) if follows else text
    words = rest.rstrip(marks) if precedes else rest
    before, after = text.removesuffix(rest), rest.removeprefix(words)
    if not words:
        return _pause(before, voice)
    spoken = "".join(phonemes + ending for phonemes, ending in _clauses(words, voice)).removesuffix("\n")
    return _pause(before, voice) + spoken + _pause(after, voice)


def _is_silent(character: str) -> bool:
    return unicodedata.category(character)[0] in "PZ" and character not in SPOKEN_MARKS


def _pause(marks: str, voice: str) -> str:
    """What espeak makes of these marks and spaces between two words."""
    if not marks:
        return ""
    (_, ending), *later_clauses = _clauses(f"la{marks} La", voice)
    return ending if later_clauses else " "
