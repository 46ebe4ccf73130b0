"""The text front ends of other trainers' voices: their symbol ids, and their BOS, blank and EOS tokens."""

import string
from collections.abc import Iterable
from typing import Any, NamedTuple

from tenuto.checkpoints.upstream.source import ModelSource
from tenuto.checkpoints.upstream.vocoders import Settings
from tenuto.data.text import SpecialTokens, script_of
from tenuto.runtime.messages import TenutoError, warn

VITS_SYMBOLS = (  # the order of the rows in the released embeddings
    '_;:,.!?¡¿—…"«»“” '
    + string.ascii_uppercase
    + string.ascii_lowercase
    + "ɑɐɒæɓʙβɔɕçɗɖðʤəɘɚɛɜɝɞɟʄɡɠɢʛɦɧħɥʜɨɪʝɭɬɫɮʟɱɯɰŋɳɲɴøɵɸθœɶʘɹɺɾɻʀʁɽʂʃʈʧʉʊʋⱱʌɣɤʍχ"
    + "ʎʏʑʐʒʔʡʕʢǀǁǂǃˈˌːˑʼʴʰʱʲʷˠˤ˞↓↑→↗↘'\u0329'ᵻ"
)
VITS_CLEANERS = {
    "english_cleaners": "espeak",
    "english_cleaners2": "espeak",
    "basic_cleaners": "characters",
    "transliteration_cleaners": "characters",
}
COQUI_ESPEAK = {"en": "en-us", "zh-cn": "cmn"}  # in espeak, plain "en" is British English
COQUI_KEEPS_CASE = (None, "", "no_cleaners", "chinese_mandarin_cleaners")


class FrontEnd(NamedTuple):
    text: Settings  # our keys under `text`
    language: str
    ids: dict[str, int]
    special_tokens: SpecialTokens
    scripts: list[str]  # empty if unknown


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
    return FrontEnd(text, settings["espeak"]["voice"] if espeak else "", ids, special_tokens, scripts)


def from_vits(source: ModelSource, settings: Settings, rows: int) -> FrontEnd:
    table, cleaners = settings.get("symbols") or VITS_SYMBOLS, settings["data"]["text_cleaners"]
    if len(table) != rows:
        raise TenutoError(
            f"{source.name} has {rows} symbols, and {len(table)} are known. Add them to its config in their order, as "
            '"symbols": ["_", ...].'
        )
    kind = VITS_CLEANERS.get(cleaners[-1], "phonemes") if cleaners else "phonemes"
    if kind == "phonemes":
        warn(f"tenuto lacks the cleaners of {source.name}, {cleaners}, so clean the text yourself.")
    ids = _single_characters((symbol, row) for row, symbol in enumerate(table) if row)
    special_tokens = (), (0,) if settings["data"].get("add_blank") else (), ()
    scripts = ["LATIN"] if kind == "espeak" else _scripts(ids)
    return FrontEnd(
        {"symbols": kind, "composed": True}, "en-us" if kind == "espeak" else "", ids, special_tokens, scripts
    )


def from_coqui(source: ModelSource, settings: Settings) -> FrontEnd:
    given: dict[str, Any] = settings["characters"]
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
    text["lowercase"] = settings.get("text_cleaner") not in COQUI_KEEPS_CASE
    ids = _single_characters(rows.items())
    language = (settings["phoneme_language"] or "") if phonemes else ""
    return FrontEnd(text, COQUI_ESPEAK.get(language, language), ids, special_tokens, [] if phonemes else _scripts(ids))
