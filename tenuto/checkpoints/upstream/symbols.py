"""How other trainers' voices read text: their symbols' ids, and the tokens that frame them."""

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
COQUI_ESPEAK = {"en": "en-us", "zh-cn": "cmn"}  # to espeak itself, en is British
COQUI_KEEPS_CASE = (None, "", "no_cleaners", "chinese_mandarin_cleaners")


class Reading(NamedTuple):
    text: Settings  # our keys under `text`
    language: str
    ids: dict[str, int]
    frame: SpecialTokens
    scripts: list[str]  # none if unknown


def _scripts(letters: Iterable[str]) -> list[str]:
    return sorted({script_of(letter) for letter in letters if letter.isalpha()})


def _single(table: Iterable[tuple[str, int]]) -> dict[str, int]:
    """Longer names are marks such as <PAD>. Of a symbol that is listed twice, the later counts."""
    return {symbol: row for symbol, row in table if len(symbol) == 1}


def of_piper(source: ModelSource, settings: Settings) -> Reading:
    table, kind = dict(settings["phoneme_id_map"]), str(settings.get("phoneme_type", "espeak")).lower().split(".")[-1]
    frame = [table.pop(mark) for mark in "^_$"]
    if kind not in ("espeak", "text") or settings.get("vowel_clusters") or any(len(ids) != 1 for ids in table.values()):
        raise TenutoError(
            f"{source.name} reads text in a way that tenuto does not. It follows Piper's espeak and text voices, with "
            "one id for each symbol and no vowel clusters."
        )
    ids, espeak = _single((symbol, row) for symbol, (row,) in table.items()), kind == "espeak"
    native = (settings.get("language") or {}).get("name_native")
    scripts = _scripts(ids) if not espeak else _scripts(f"a{native}") if native else []
    text = {"symbols": "espeak" if espeak else "characters", "lowercase": espeak or not any(map(str.isupper, ids))}
    return Reading(text, settings["espeak"]["voice"] if espeak else "", ids, frame, scripts)


def of_vits(source: ModelSource, settings: Settings, rows: int) -> Reading:
    table, cleaners = settings.get("symbols") or VITS_SYMBOLS, settings["data"]["text_cleaners"]
    if len(table) != rows:
        raise TenutoError(
            f"{source.name} has {rows} symbols, and {len(table)} are known. Add them to its config in their order, as "
            '"symbols": ["_", ...].'
        )
    kind = VITS_CLEANERS.get(cleaners[-1], "phonemes") if cleaners else "phonemes"
    if kind == "phonemes":
        warn(f"tenuto lacks the cleaners of {source.name}, {cleaners}, so give it text as they would have left it.")
    ids = _single((symbol, row) for row, symbol in enumerate(table) if row)
    frame = (), (0,) if settings["data"].get("add_blank") else (), ()
    scripts = ["LATIN"] if kind == "espeak" else _scripts(ids)
    return Reading({"symbols": kind, "composed": True}, "en-us" if kind == "espeak" else "", ids, frame, scripts)


def of_coqui(source: ModelSource, settings: Settings) -> Reading:
    given: dict[str, Any] = settings["characters"]
    letters, punctuation = given["characters"], given["punctuations"]
    if "VitsCharacters" in (given.get("characters_class") or ""):
        given = {"pad": given["pad"], "blank": "<BLNK>"}
        table = [given["pad"], *punctuation, *letters, *(settings["characters"].get("phonemes") or ""), "<BLNK>"]
    else:
        letters = (given.get("phonemes") or letters) if settings["use_phonemes"] else letters
        letters = dict.fromkeys(letters) if given.get("is_unique") else letters
        marks = [given[mark] for mark in ("pad", "eos", "bos", "blank") if given.get(mark)]
        table = [*marks, *(sorted(letters) if given.get("is_sorted", True) else letters), *punctuation]
    rows = {symbol: row for row, symbol in enumerate(table)}

    def token(mark: str, used: bool) -> tuple[int, ...]:
        return (rows[given[mark]],) if used else ()

    ends, phonemes = settings["enable_eos_bos_chars"], settings["use_phonemes"]
    frame = token("bos", ends), token("blank", settings["add_blank"]), token("eos", ends)
    if phonemes and "espeak" not in (settings.get("phonemizer") or ""):
        warn(
            f"{source.name} learnt from the phonemes of {settings.get('phonemizer')}, and gets espeak's, which differ."
        )
    text = {"symbols": "espeak" if phonemes else "characters", "composed": True}
    text["lowercase"] = settings.get("text_cleaner") not in COQUI_KEEPS_CASE
    ids = _single(rows.items())
    language = (settings["phoneme_language"] or "") if phonemes else ""
    return Reading(text, COQUI_ESPEAK.get(language, language), ids, frame, [] if phonemes else _scripts(ids))
