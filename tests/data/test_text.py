"""From text to symbols, ids and lines to speak."""

import unicodedata
from importlib.util import find_spec
from pathlib import Path

import pytest

from helpers import TINY_VOICE
from tenuto.config.recipes import load_recipe
from tenuto.data import phonemes
from tenuto.data.cache import Cache
from tenuto.data.corpus import Clip
from tenuto.data.phonemes import phonemise, piper_table
from tenuto.data.sentences import MAX_SYMBOLS, prepare
from tenuto.data.text import TextConfig, Vocabulary, count_tokens, tidy, to_symbols
from tenuto.runtime.messages import TenutoError

needs_piper = pytest.mark.skipif(not find_spec("piper"), reason="needs the phonemes extra")
TEXTS = {
    "en-us": "Dr. Smith paid 25 dollars. Did he, really?",
    "de": "Über die Straße läuft ein Bär. Ich möchte 3 Brötchen!",
    "fa": "من می\u200cخواهم فارسی صحبت کنم. سلام، دنیا؟",  # noqa: RUF001
}
CHARACTERS = TextConfig()


def vocabulary_of(*texts):
    return Vocabulary.of(Clip(Path(), "", 1, 1, text, symbols=to_symbols(tidy(text), CHARACTERS)) for text in texts)


def lines_of(text, vocabulary=None):
    return prepare(text, None, None, vocabulary or vocabulary_of(text), CHARACTERS).lines


@pytest.mark.parametrize("text", TEXTS.values())
def test_characters_of_any_script_survive_and_are_the_same_in_speaking(text):
    vocabulary, symbols = vocabulary_of(*TEXTS.values()), to_symbols(tidy(text), CHARACTERS)
    ids, names = vocabulary.ids(symbols), {row: symbol for symbol, row in vocabulary.symbols.items()}
    assert len(ids) == count_tokens(symbols)
    assert unicodedata.normalize("NFC", "".join(names[row] for row in ids[2:-1:2])) == text.lower()
    typed = unicodedata.normalize("NFD", text).replace(" ", " \t")
    assert [line.opens_sentence for line in lines_of(typed, vocabulary)] == [True, True]
    assert " ".join(line.symbols for line in lines_of(typed, vocabulary)) == symbols


def test_unknown_symbols_are_reported_and_an_unknown_script_is_refused(capsys):
    vocabulary = vocabulary_of("a cafe.")
    assert lines_of("A café €.", vocabulary)[0].symbols == "a cafe ."
    assert "U+20AC" in capsys.readouterr().err
    with pytest.raises(TenutoError, match=r"never saw the script .*U\+0633"):
        lines_of("A cafe. سلام", vocabulary)
    with pytest.raises(TenutoError, match="nothing that this voice can say"):
        lines_of(" ... ", vocabulary)


@pytest.mark.parametrize("text", ["so many words " * 200, "first this, then that, " * 100, "x" * 3000])
def test_endless_text_is_cut_into_short_lines_and_loses_nothing(text):
    lines = lines_of(text)
    assert all(MAX_SYMBOLS // 8 < len(line.symbols) <= MAX_SYMBOLS for line in lines)
    assert [line.opens_sentence for line in lines] == [True] + [False] * (len(lines) - 1)
    assert (" " if " " in text else "").join(line.symbols for line in lines) == text.strip()


def test_no_is_norwegian():
    assert load_recipe(TINY_VOICE, ["text.language=no"]).text.language == "no"


@needs_piper
@pytest.mark.parametrize("language", TEXTS)
def test_the_ids_are_pipers(language):
    from piper.phoneme_ids import phonemes_to_ids
    from piper.voice import PiperConfig, PiperVoice

    symbols = phonemise(TEXTS[language], language)
    theirs = PiperVoice(None, PiperConfig(256, 1, 22050, language, {}, "espeak"))
    expected = [id for line in theirs.phonemize(TEXTS[language]) for id in phonemes_to_ids(line)]
    vocabulary = Vocabulary.of([Clip(Path(), "", 1, 1, symbols=symbols)], piper_table())
    assert len(expected) > 50
    assert vocabulary.ids(symbols) == expected


@needs_piper
def test_known_ids_raw_phonemes_and_a_wrong_language():
    vocabulary = Vocabulary(piper_table(), 256, [], [], [], [])
    assert vocabulary.ids(phonemise("Hi.", "en")) == [1, 0, 20, 0, 120, 0, 14, 0, 74, 0, 10, 0, 2]
    assert " xyz " in phonemise("Say [[ xyz ]] now.", "en")
    with pytest.raises(TenutoError, match="no language 'qq'"):
        phonemise("Hi.", "qq")


@needs_piper
def test_phonemes_are_computed_once_for_each_text_and_language(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    calls, asked = [], [("Hand", "en"), ("Hand", "de"), ("Hand", "en"), ("Arm", "en")]
    monkeypatch.setattr(phonemes, "phonemise", lambda *pair: calls.append(pair) or phonemise(*pair))
    for _ in range(2):
        with Cache("phonemes") as cache:
            assert [phonemes.remembering(cache)(*pair) for pair in asked] == [phonemise(*pair) for pair in asked]
    assert len(calls) == 3

    cache.path.write_bytes(b"not a database" * 100)
    with Cache("phonemes") as cache:
        assert phonemes.remembering(cache)("Hand", "de") == phonemise("Hand", "de")
    assert "without the cache" in capsys.readouterr().err
