"""The text front ends of other trainers' voices: their symbol ids, and their BOS, blank and EOS tokens."""

import re
import string
from collections.abc import Iterable
from typing import NamedTuple

from tenuto.checkpoints.upstream.source import ModelSource, Settings
from tenuto.data.text.vocabulary import SpecialTokens, script_of
from tenuto.runtime import limits
from tenuto.runtime.files import read_text
from tenuto.runtime.messages import TenutoError, warn

VITS_SYMBOLS = (  # the order of the rows in the released embeddings
    '_;:,.!?¡¿—…"«»“” '
    + string.ascii_uppercase
    + string.ascii_lowercase
    + "ɑɐɒæɓʙβɔɕçɗɖðʤəɘɚɛɜɝɞɟʄɡɠɢʛɦɧħɥʜɨɪʝɭɬɫɮʟɱɯɰŋɳɲɴøɵɸθœɶʘɹɺɾɻʀʁɽʂʃʈʧʉʊʋⱱʌɣɤʍχ"
    + "ʎʏʑʐʒʔʡʕʢǀǁǂǃˈˌːˑʼʴʰʱʲʷˠˤ˞↓↑→↗↘'\u0329'ᵻ"
)
VITS_CLEANERS = {  # the kind of symbols that each gives, and its steps in data/text/cleaners.py
    "english_cleaners": ("espeak", ["lowercase", "english_titles"]),
    "english_cleaners2": ("espeak", ["lowercase", "english_titles"]),
    "basic_cleaners": ("characters", []),
    "transliteration_cleaners": ("characters", ["ascii"]),
}
COQUI_CLEANERS: dict[str, list[str]] = {
    "no_cleaners": [],
    "basic_cleaners": [],
    "basic_german_cleaners": [],
    "transliteration_cleaners": [],  # despite its name
    "basic_turkish_cleaners": ["turkish_case"],
    "english_cleaners": ["lowercase", "english_titles", "english_and", "coqui_punctuation"],
    "phoneme_cleaners": ["english_titles", "english_and", "coqui_punctuation"],
    "french_cleaners": ["lowercase", "french_and", "coqui_punctuation"],
    "portuguese_cleaners": ["lowercase", "portuguese_and", "coqui_punctuation"],
    "multilingual_cleaners": ["lowercase", "coqui_punctuation"],
    "multilingual_phoneme_cleaners": ["coqui_punctuation"],
}
COQUI_ESPEAK = {"en": "en-us", "zh-cn": "cmn"}  # in espeak, plain "en" is British English
COQUI_KEEPS_CASE = ("no_cleaners", "chinese_mandarin_cleaners", "phoneme_cleaners", "multilingual_phoneme_cleaners")


class FrontEnd(NamedTuple):
    text: Settings  # our keys under `text`
    language: str
    ids: dict[str, int]
    special_tokens: SpecialTokens
    scripts: list[str]  # empty if unknown
    cleaners: list[str]


def _scripts(letters: Iterable[str]) -> list[str]:
    return sorted({script_of(letter) for letter in letters if letter.isalpha()})


def _single_characters(table: Iterable[tuple[str, int]]) -> dict[str, int]:
    """Drop special tokens such as <PAD>. A symbol that is listed twice gets its later id."""
    return {symbol: row for symbol, row in table if len(symbol) == 1}


def from_piper(source: ModelSource, settings: Settings) -> FrontEnd:
    table, kind = dict(settings["phoneme_id_map"]), str(settings.get("phoneme_type", "espeak")).lower().split(".")[-1]
    special_tokens = [table.pop(mark) for mark in "^_$"]
    if kind not in ("espeak", "text") or settings.get("vowel_clusters") or any(len(ids) != 1 for ids in table.values()):
        raise TenutoError(
            f"{source.name} has an unsupported text front end. tenuto imports Piper's espeak and text voices, with "
            "one id for each symbol and no vowel clusters."
        )
    ids, espeak = _single_characters((symbol, row) for symbol, (row,) in table.items()), kind == "espeak"
    native = (settings.get("language") or {}).get("name_native")
    scripts = _scripts(ids) if not espeak else _scripts(f"a{native}") if native else []
    text = {"symbols": "espeak" if espeak else "characters", "lowercase": espeak or not any(map(str.isupper, ids))}
    language = settings["espeak"]["voice"] if espeak else ""
    return FrontEnd(text, language, ids, special_tokens, scripts, ["arabic_vowels"] if language == "ar" else [])


def from_vits(source: ModelSource, settings: Settings, rows: int) -> FrontEnd:
    table, cleaners = settings.get("symbols") or VITS_SYMBOLS, settings["data"]["text_cleaners"]
    if listing := not settings.get("symbols") and source.beside("vocab.txt"):
        table = read_text(listing, limits.RECIPE).splitlines()
    if len(table) != rows:
        raise TenutoError(
            f"{source.name} has {rows} symbols, and {len(table)} are known. Add them to its config in their order, as "
            '"symbols": ["_", ...], or put MMS\'s vocab.txt beside it.'
        )
    if training_files := re.fullmatch(r".*\.(ltr|uroman)", settings["data"].get("training_files", "")):
        # An MMS voice. Its code never runs the cleaner that its config names.
        tokenizer: Settings = {"phonemize": False, "is_uroman": training_files[1] == "uroman"}
        if re.fullmatch("[a-z]{3}", folder := source.path.absolute().parent.name):  # as its archive names it
            tokenizer["language"] = folder
        tokenizer["add_blank"] = bool(settings["data"].get("add_blank"))
        return from_transformers(source, {symbol: row for row, symbol in enumerate(table)}, tokenizer)
    kind = VITS_CLEANERS[cleaners[-1]][0] if cleaners and cleaners[-1] in VITS_CLEANERS else "phonemes"
    steps = [step for name in cleaners if kind != "phonemes" for step in VITS_CLEANERS.get(name, ("", []))[1]]
    if set(cleaners) - VITS_CLEANERS.keys():
        warn(f"tenuto lacks the cleaners of {source.name}, {cleaners}, so clean the text yourself.")
    # Id 0 is the blank. Its symbol is usually the padding mark, but may be a letter too.
    ids = _single_characters((symbol, row) for row, symbol in enumerate(table) if row or symbol != "_")
    special_tokens = (), (0,) if settings["data"].get("add_blank") else (), ()
    scripts = ["LATIN"] if kind == "espeak" else _scripts(ids)
    language = "en-us" if kind == "espeak" else ""
    return FrontEnd({"symbols": kind, "composed": True}, language, ids, special_tokens, scripts, steps)


def from_coqui(source: ModelSource, settings: Settings) -> FrontEnd:
    given = settings["characters"]
    letters, punctuation = given["characters"], given["punctuations"]
    if "VitsCharacters" in (given.get("characters_class") or ""):
        given = {"pad": given["pad"], "blank": "<BLNK>"}
        table = [given["pad"], *punctuation, *letters, *(settings["characters"].get("phonemes") or ""), "<BLNK>"]
    else:
        letters = (given.get("phonemes") or letters) if settings["use_phonemes"] else letters
        letters = dict.fromkeys(letters) if given.get("is_unique") else letters
        special = [given[mark] for mark in ("pad", "eos", "bos", "blank") if given.get(mark)]
        table = [*special, *(sorted(letters) if given.get("is_sorted", True) else letters), *punctuation]
    rows = {symbol: row for row, symbol in enumerate(table)}

    def token(mark: str, used: bool) -> tuple[int, ...]:
        return (rows[given[mark]],) if used else ()

    ends, phonemes = settings["enable_eos_bos_chars"], settings["use_phonemes"]
    special_tokens = token("bos", ends), token("blank", settings["add_blank"]), token("eos", ends)
    if phonemes and "espeak" not in (settings.get("phonemizer") or ""):
        warn(f"{source.name} was trained on phonemes from {settings.get('phonemizer')}. It will get espeak's instead.")
    text = {"symbols": "espeak" if phonemes else "characters", "composed": True}
    cleaner = settings.get("text_cleaner") or "no_cleaners"
    if cleaner not in COQUI_CLEANERS:
        warn(f"tenuto lacks the cleaner of {source.name}, {cleaner}, so clean the text yourself.")
    text["lowercase"], steps = cleaner not in COQUI_KEEPS_CASE, COQUI_CLEANERS.get(cleaner, [])
    ids = _single_characters(rows.items())
    language = (settings["phoneme_language"] or "") if phonemes else ""
    scripts = [] if phonemes else _scripts(ids)
    return FrontEnd(text, COQUI_ESPEAK.get(language, language), ids, special_tokens, scripts, steps)


def from_transformers(source: ModelSource, table: dict[str, int], settings: Settings) -> FrontEnd:
    """The rules of VitsTokenizer. Its blank is id 0, which in the MMS voices is also a letter."""
    ids, espeak = _single_characters(table.items()), settings.get("phonemize", True)
    normalize = settings.get("normalize", True) and not espeak
    language = "en-us" if espeak else settings.get("language") or ""
    used = {"transformers": normalize, "romanian_cedilla": language == "ron", "uroman": settings.get("is_uroman")}
    if used["uroman"]:
        warn(f"{source.name} needs romanised text. Convert other scripts with uroman first.")
    lowercase = normalize and not any(map(str.isupper, ids))
    text = {"symbols": "espeak" if espeak else "characters", "composed": True, "lowercase": lowercase}
    special_tokens = (), (0,) if settings.get("add_blank", True) else (), ()
    cleaners = [name for name in used if used[name]]
    return FrontEnd(text, language, ids, special_tokens, ["LATIN"] if espeak else _scripts(ids), cleaners)
