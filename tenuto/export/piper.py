"""Exporting a voice for Piper, wyoming-piper and sherpa-onnx: an ONNX graph, Piper's JSON file and a tokens file."""

import json
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tenuto.checkpoints.pretrained import Pretrained
from tenuto.config.schema import Config
from tenuto.data.text.cleaners import clean
from tenuto.data.text.espeak import espeak_voice
from tenuto.data.text.normalising import with_question_marks
from tenuto.data.text.phonemes import PINYIN_MARKS
from tenuto.data.text.substitutes import substitutes
from tenuto.data.text.vocabulary import (
    TextConfig,
    TextError,
    Vocabulary,
    language_family,
    list_symbols,
    standard_code,
    tidy,
    to_symbols,
)
from tenuto.export.onnx_graphs import PiperGraph, verified_onnx
from tenuto.inference.voice import max_token_frames
from tenuto.models.voice import VoiceConfig, VoiceModel
from tenuto.runtime.messages import extra, note, warn

COMMON_CHARACTERS = (*range(0x2070), *range(0xAC00, 0xD7A4))  # the alphabets, punctuation and Hangul syllables
Table = dict[str, list[int]]  # the ids for each character


def piper_files(pretrained: Pretrained, network: VoiceModel, output: Path) -> Iterator[tuple[Path, bytes]]:
    config, vocabulary = pretrained.config, pretrained.vocabulary
    assert vocabulary
    warn_of_cleaners(vocabulary)
    special = {mark: list(ids) for mark, ids in zip("^_$", vocabulary.special_tokens, strict=True)}
    for row, language in enumerate(vocabulary.languages):
        name = "".join(letter if letter.isalnum() else "-" for letter in language)
        path = output.with_suffix(f".{name}.onnx") if len(vocabulary.languages) > 1 else output
        own = _for_language(vocabulary, language)
        table, settings = _table(own, config.text, language), _piper_settings(config, own, language, path.stem)
        ids = _pinyin_table(table, special) if settings["phoneme_type"] == "pinyin" else table | special
        graph = PiperGraph(network, row, max_token_frames(config.audio))
        yield path, verified_onnx(replace(pretrained, vocabulary=own), graph, row, _sherpa_metadata(settings, own))
        content = json.dumps(settings | {"phoneme_id_map": ids}, ensure_ascii=False, indent=1)
        yield path.with_suffix(".onnx.json"), content.encode()
        if language in vocabulary.phonemisers:
            note(f"{path.name} gets no tokens file, since sherpa-onnx lacks Piper's phonemiser for {language}.")
            continue
        tokens = table | special if config.text.symbols == "espeak" else table
        lines = (f"{symbol} {ids[0]}\n" for symbol, ids in tokens.items() if len(ids) == 1)
        yield path.with_suffix(".tokens.txt"), "".join(lines).encode()


def _for_language(vocabulary: Vocabulary, language: str) -> Vocabulary:
    """Each file of a voice with several languages reads its own, by default with a speaker of that language."""
    if len(vocabulary.languages) == 1:
        return vocabulary
    usual = dict(zip(vocabulary.speakers, vocabulary.usual_languages, strict=True))
    default = next((name for name in usual if usual[name] == language), vocabulary.default_speaker)
    return replace(vocabulary, usual_languages=[language] * len(usual), default_speaker=default)


def _pinyin_table(table: Table, special: Table) -> Table:
    """Piper looks up whole initials and finals, and adds a blank only after a tone or a mark. We train on letters."""
    units, blank = extra("piper.phonemize_chinese", "phonemes"), special["_"]
    found = special | {"^": special["^"] + blank, "\u00d8": []}  # the second stands for no initial
    for unit in [unit for unit in units.PHONEME_TO_ID if unit not in found]:
        ids = [id for symbol in PINYIN_MARKS.get(unit, unit) if symbol in table for id in table[symbol] + blank]
        found[unit] = ids[:-1] if unit in units.GROUP_END_PHONEMES else ids
    return found


def readings(vocabulary: Vocabulary, text: TextConfig, language: str) -> dict[str, str]:
    """The symbols that tenuto makes of each character that the voice can read."""
    typed = {*vocabulary.symbols, *"".join(vocabulary.symbols).upper(), *map(chr, COMMON_CHARACTERS)}
    found = {}
    for each in sorted(each for each in typed if each == " " or tidy(each) == each):
        try:  # between digits, because some cleaners strip the ends
            symbols = to_symbols(clean(f"0{each}0", language, text, vocabulary), text)[1:-1]
        except TextError:
            continue
        if symbols and set(symbols) <= vocabulary.symbols.keys():
            found[each] = symbols
    return found


def warn_of_cleaners(vocabulary: Vocabulary) -> None:
    if skipped := [name for name in vocabulary.cleaners if name not in ("transformers", "romanian_cedilla")]:
        warn(f"other programs will not apply all of this voice's text cleaners: {', '.join(skipped)}.")


def _table(vocabulary: Vocabulary, text: TextConfig, language: str) -> Table:
    """Give each character the ids that training gave it, and warn where a runtime will look up something else."""
    if text.symbols == "espeak":
        rows = vocabulary.symbols
        rows = rows | {symbol: rows[near] for symbol, near in substitutes(rows, phonemes=True).items()}
        if with_question_marks(";", language_family(language)) == "?" and "?" in vocabulary.symbols:
            rows[";"] = rows["?"]
        return {symbol: [row] for symbol, row in rows.items()}
    wanted = readings(vocabulary, text, language)
    for runtime, reading in (("Piper", _in_piper), ("sherpa-onnx", _in_sherpa)):
        if wrong := [each for each, symbols in wanted.items() if reading(each, wanted) != symbols]:
            warn(f"{runtime} will misread {list_symbols(wrong)}. Where you can, give it what `say --phonemes` prints.")
    blank = vocabulary.special_tokens[1]
    wanted |= substitutes(vocabulary.symbols, phonemes=text.symbols == "phonemes") if not vocabulary.cleaners else {}
    return {
        each: [id for symbol in symbols for id in (*blank, vocabulary.symbols[symbol])][len(blank) :]
        for each, symbols in wanted.items()
        if len(symbols) == 1 or unicodedata.is_normalized("NFD", each)  # no runtime looks up the others
    }


def _in_piper(character: str, table: dict[str, str]) -> str:
    """Piper splits accents from letters before it looks them up, and reserves three marks for its special tokens."""
    return "".join(table.get(part, "") for part in unicodedata.normalize("NFD", character) if part not in "^_$")


def _in_sherpa(character: str, table: dict[str, str]) -> str:
    """sherpa-onnx lower-cases ASCII letters before it looks them up, and has one id for each character."""
    symbols = table.get(character.lower() if character.isascii() else character, "")
    return symbols if len(symbols) == 1 else ""


def _piper_settings(config: Config, vocabulary: Vocabulary, language: str, name: str) -> dict[str, Any]:
    assert isinstance(config.model, VoiceConfig)
    delivery, speakers, espeak = config.delivery, vocabulary.speakers, config.text.symbols == "espeak"
    voice = (espeak_voice(language) if espeak else language) or "en-us"  # Piper requires one even for characters
    phonemiser = vocabulary.phonemisers.get(language, "espeak" if espeak else "text")
    if voice == "ar" and phonemiser != "arabic" and "arabic_vowels" not in vocabulary.cleaners:
        voice = "sem/ar"  # the same espeak voice. Under the name "ar", Piper would add vowel marks first
    if not language:
        warn("the voice has no language, so it is labelled en_US. Train with text.language=CODE to name one.")
    family, *region = standard_code(language or "en-us").split("-")[:2]
    high_quality = getattr(config.model.decoder, "block_type", None) == 1
    quality = "low" if config.audio.sample_rate < 22050 else "high" if high_quality else "medium"
    return {
        "dataset": name,
        "audio": {"sample_rate": config.audio.sample_rate, "quality": quality},
        "language": {"code": "_".join([family, *map(str.upper, region)]), "family": family},
        "espeak": {"voice": voice},
        "phoneme_type": "espeak" if phonemiser == "arabic" else phonemiser,
        "inference": {
            "noise_scale": delivery.noise,
            "length_scale": 1 / delivery.speed,
            "noise_w": delivery.duration_noise,
        },
        "hop_length": config.audio.hop,
        "num_symbols": vocabulary.rows,
        "num_speakers": len(speakers),
        "speaker_id_map": {speaker: row for row, speaker in enumerate(speakers)} if len(speakers) > 1 else {},
        "default_speaker_id": speakers.index(vocabulary.default_speaker or speakers[0]),
    }


def _sherpa_metadata(settings: dict[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
    """sherpa-onnx chooses the graph's inputs, and an espeak voice's special tokens, by the comment."""
    espeak, (bos, blank, _) = settings["phoneme_type"] == "espeak", vocabulary.special_tokens
    if like_coqui := espeak and not all(vocabulary.special_tokens):
        warn("sherpa-onnx will add a comma to each sentence, as it does for every espeak voice without BOS and EOS.")
    return {
        "model_type": "vits",
        "comment": "coqui" if like_coqui else "piper",
        "language": settings["language"]["code"],
        "sample_rate": settings["audio"]["sample_rate"],
        "n_speakers": settings["num_speakers"],
        "add_blank": len(blank),
        "use_eos_bos": len(bos),
        **{
            key: ids[0]
            for key, ids in zip(("bos_id", "blank_id", "eos_id"), vocabulary.special_tokens, strict=True)
            if ids
        },
        **({"voice": settings["espeak"]["voice"], "has_espeak": 1} if espeak else {"frontend": "characters"}),
    }
