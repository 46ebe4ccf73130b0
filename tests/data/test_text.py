"""From text to symbols, ids and lines to speak."""
# ruff: noqa: RUF001

import unicodedata
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import pytest

from helpers import ROOT, TINY_VOICE, stored, train_voice, write_voices
from tenuto.checkpoints.format import VOCABULARY
from tenuto.config.recipes import load_recipe
from tenuto.data.audio import AudioError
from tenuto.data.cache import Cache
from tenuto.data.clips.corpus import Clip
from tenuto.data.text import phonemes
from tenuto.data.text.cleaners import clean
from tenuto.data.text.espeak import espeak_voice, piper_table
from tenuto.data.text.phonemes import phonemise
from tenuto.data.text.sentences import MAX_SYMBOLS, choose, prepare
from tenuto.data.text.vocabulary import TextConfig, Vocabulary, count_tokens, tidy, to_symbols
from tenuto.data.text.warnings import check_languages, misreadings
from tenuto.runtime.messages import TenutoError

needs_piper = pytest.mark.skipif(not find_spec("piper"), reason="needs the phonemes extra")
TEXTS = {
    "en-us": "Dr. Smith paid 25 dollars. Did he, really?",
    "de": "Über die Straße läuft ein Bär. Ich möchte 3 Brötchen!",
    "fa": "من می\u200cخواهم فارسی صحبت کنم. سلام، دنیا؟",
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
    calls, asked = [], [(*pair, "espeak") for pair in (("Hand", "en"), ("Hand", "de"), ("Hand", "en"), ("Arm", "en"))]
    monkeypatch.setattr(phonemes, "phonemise", lambda *pair: calls.append(pair) or phonemise(*pair))
    for _ in range(2):
        with Cache("phonemes") as cache:
            assert [phonemes.remembering(cache)(*pair) for pair in asked] == [phonemise(*pair) for pair in asked]
    assert len(calls) == 3

    cache.path.write_bytes(b"not a database" * 100)
    with Cache("phonemes") as cache:
        assert phonemes.remembering(cache)("Hand", "de", "espeak") == phonemise("Hand", "de")
    assert "without the cache" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("language", "expected"),
    [*((code, "ırmak izmir") for code in ("tr", "tr-tr", "tur", "az", "azj")), ("de", "irmak i\u0307zmir")],
)
def test_case_follows_the_language(language, expected):
    assert to_symbols(clean("Irmak İzmir", language, CHARACTERS, None), CHARACTERS) == expected


def test_training_gives_turkish_capitals_their_own_small_letters(tmp_path):
    clips = write_voices(tmp_path / "clips", clips=4, speakers=("anna",))
    (clips / "metadata.csv").write_text("".join(f"{name}|Irmak İz.\n" for name in range(4)), encoding="utf-8")
    vocabulary = stored(train_voice(f"{clips},language=tr", tmp_path / "run", steps=1))["vocabulary"]
    assert vocabulary["symbols"].keys() == set("ırmak iz.")


def test_a_voice_keeps_the_case_rule_that_it_was_trained_with():
    new = Vocabulary.of([Clip(Path(), "", 1, 1, language="tr", symbols="iız")])
    old = VOCABULARY.validate_python({key: value for key, value in asdict(new).items() if key != "dotless_i"})
    english = Vocabulary.of([Clip(Path(), "", 1, 1, language="en", symbols="iz")])
    spoken = [lines_of("Iz", each)[0].symbols for each in (new, new.upon(english), old, new.upon(old))]
    assert spoken == ["ız", "ız", "iz", "iz"]


@needs_piper
def test_espeak_takes_every_usual_code_of_a_language():
    expected = {
        "en": "en en-gb en_GB eng en-au",
        "en-us": "en-us en_US",
        "de": "de-de de_AT deu ger",
        "cmn": "zh cmn zh-cn zh_TW zh-Hans zho",
        "yue": "yue zh-hk",
        "nb": "no nb nb_NO nob",
        "es-419": "es-mx es_AR es-419",
        "pt": "pt pt_PT por",
        "pt-br": "pt_BR",
        "fr": "fr_FR fr-ca",
        "ru": "ru_RU rus",
        "sr": "sr sr-Latn sr_RS",
        "he": "iw heb",
        "fa": "fa_IR pes",
        "en-gb-x-rp": "en-gb-x-rp",
        "en-us+f3": "en-us+f3",
    }
    for voice, codes in expected.items():
        assert {code: espeak_voice(code) for code in codes.split()} == dict.fromkeys(codes.split(), voice)
    assert phonemise("Printing", "de_DE") == phonemise("Printing", "de") != phonemise("Printing", "en")


def test_a_voices_language_can_be_chosen_by_another_code():
    names = ["cmn", "en-gb", "en-us", "nb", "ru"]
    assert [choose("language", code, names) for code in ("zh", "en_GB", "en_US", "no", "ru_RU")] == [0, 1, 2, 3, 4]
    with pytest.raises(TenutoError, match="no language 'en_AU'"):
        choose("language", "en_AU", names)


@needs_piper
@pytest.mark.parametrize(
    ("text", "language", "cure"),
    [
        ("θˈæŋk ju", "en-us", r"text\.symbols=phonemes"),
        ("ðə kæt", "en-us", r"text\.symbols=phonemes"),
        ("bɔ̃ʒuʁ", "fr", r"text\.symbols=phonemes"),
        ("雨が降ります。", "ja_JP", "in kana"),
        ("漢字 안녕", "ko", "CJK letters in ko"),
        ("Er sagte Привет.", "de", "CYRILLIC letters in de"),
    ],
)
def test_text_that_espeak_would_spell_out_costs_its_clip(text, language, cure):
    with pytest.raises(AudioError, match=cure):
        phonemise(text, language)


@needs_piper
@pytest.mark.parametrize(
    ("text", "language"),
    [
        ("Say [[ θˈæŋk ]].", "en"),
        ("2 π r, café", "en"),
        ("mən", "az"),
        ("コーヒー", "ja"),
        ("你好", "zh"),
        ("Привет, Bob", "ru"),
    ],
)
def test_text_that_espeak_reads_is_kept(text, language):
    assert 3 < len(phonemise(text, language)) < 25


@needs_piper
def test_say_skips_a_word_that_espeak_would_spell_out(capsys):
    vocabulary, config = Vocabulary(piper_table(), 256, [], [""], ["en"], ["en"]), TextConfig("espeak")
    assert prepare("Good Привет night", None, None, vocabulary, config).lines[0].symbols == phonemise(
        "Good night", "en"
    )
    assert "skipped Привет" in capsys.readouterr().err
    with pytest.raises(TenutoError, match="double brackets"):
        prepare("θˈæŋk", None, None, vocabulary, config)


@pytest.mark.parametrize("symbols", ["characters", pytest.param("espeak", marks=needs_piper)])
@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("Dr. Smith met Mrs. J. R. Jones. They left.", 2),
        ("Take fruit, e.g. Apples, i.e. No. 5, or e.g. pears.", 1),
        ("So am I. He said no. 5 came 1st. Fine.", 4),
        ("It is 20 °C. Give it 5 V. Use USB-C. Wait 9 ms. Ask J.-P. Roy or Ms. Lee.", 5),
        ("Obst, z. B. Birnen, bzw. Nr. 5.", 1),
    ],
)
def test_an_abbreviation_does_not_end_a_sentence(symbols, text, count):
    espeak = symbols == "espeak"
    vocabulary = Vocabulary(piper_table(), 256, [], [""], ["en"], ["en"]) if espeak else vocabulary_of(text)
    assert len(prepare(text, None, None, vocabulary, TextConfig(symbols)).lines) == count


@needs_piper
@pytest.mark.parametrize("marks", [*(f"{mark} " for mark in ".!?,;:…"), "... ", '!" ', "。", "，", " (", "—", " "])
def test_a_mark_beside_phonemes_is_read_as_it_is_beside_a_word(marks):
    hello, world = phonemise("Hello", "en"), phonemise("World", "en")
    expected = phonemise(f"Hello{marks}World", "en")
    assert phonemise(f"[[{hello}]]{marks}World", "en") == expected
    assert phonemise(f"Hello{marks}[[{world}]]", "en") == expected
    assert phonemise(f"[[{hello}]]{marks}[[{world}]]", "en") == expected


@needs_piper
@pytest.mark.parametrize(
    ("text", "language", "expected"),
    [
        ("Wait... Go", "en", "wˈeɪt, ɡˈəʊ"),
        ("Wait… go", "en", "wˈeɪt, ɡˈəʊ"),
        ("Wait—go", "en", "wˈeɪt; ɡˈəʊ"),
        ("...go", "en", "ɡˈəʊ"),
        ("好，好、好", "zh", "χˈɑu2, χˈɑu2, χˈɑu2"),
        ("[[g'i:ʤ t͡ʃẽ]]!", "en", "ɡˈiːdʒ tʃe\u0303!"),
        ("[[gʦ]]", "lb", "gʦ"),
    ],
)
def test_pauses_and_keyboard_ipa_reach_the_voice(text, language, expected):
    assert phonemise(text, language) == expected


@needs_piper
@pytest.mark.parametrize(
    ("text", "language", "expected"),
    [
        ("Pay $4.50 or £12 by 7:00 on 3/4.", "en", ["$4.50", "£12", "7:00", "3/4"]),
        ("IT is NOT for the BBC, Henry VIII or [[bɒb]]'s dog.", "en", ["]]'s", "VIII"]),
        ("I was 3. Then came the 4th, and 25 dollars.", "en", []),
        ("Bei 21°C gehen wir 5 km, mit 3 Kindern.", "de", ["21°C", "5 km"]),
        ("気温は21°Cで10:00です。", "ja", ["10:00", "21°C"]),
        ("за\u0301мок замо\u0301к", "uk", ["за\u0301мок"]),
        ("за\u0301мок замо\u0301к", "ru", []),
        ("объе\u0301кт 2-й", "ru", ["2-й"]),
        ("au XXe siècle à 10h30", "fr", ["10h30", "XXe"]),
        ("el 1.º del siglo XX", "es", ["1.º"]),
        ("9/11, the 100m", "en", ["9/11", "100m"]),
        ("Am 3. Oktober 1990. Zum 4. mal, für 4,50 €.", "de_DE", ["4,50 €", "3."]),
    ],
)
def test_what_espeak_misreads_is_found(text, language, expected):
    assert list(misreadings(text, language)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Title\n\nThe kettle began to whistle while we were looking for the\ncups.\nThe end", [5, 63, 7]),
        ("Things to pack\r\nTowels\r\nsoap\r\ncandles", [14, 6, 4, 7]),
        ("# A heading that is so long that it could be taken for prose\nwe need:\n- tea\n* a cup", [58, 8, 3, 5]),
        ("## Steps (all)\nto do:\n1) milk (cold)\n2) eggs", [11, 6, 14, 7]),
    ],
)
def test_headings_and_list_items_end_with_a_pause(text, expected):
    lines = lines_of(text)
    assert [len(line.symbols) for line in lines] == expected
    assert all(line.opens_sentence for line in lines)


@needs_piper
def test_a_symbol_that_was_never_heard_becomes_the_nearest_that_was(capsys):
    heard = Vocabulary.of([Clip(Path(), "", 1, 1, language="en", symbols=phonemise("Lock it, Jo.", "en"))])
    [line] = prepare("[[lˈɒx]]; it?", None, None, heard, TextConfig("espeak")).lines
    assert line.symbols == "lˈɒk, ɪt."
    assert "says ';' as ',', '?' as '.', 'x' as 'k'" in capsys.readouterr().err
    assert lines_of("A fox?", vocabulary_of("a fork."))[0].symbols == "a fo."  # a letter is no phoneme


def test_the_language_of_transcripts_is_recognised(capsys):
    pytest.importorskip("py3langid", reason="needs the phonemes extra")
    dutch = (ROOT / "benchmarks/sentences_nl.txt").read_text(encoding="utf-8").splitlines()
    for texts, code, is_named in ((dutch, "en", True), (dutch, "nl_BE", False), (dutch[:2], "en", False)):
        check_languages((Clip(Path(), "", 0, 0, text, language=code) for text in texts), None)
        assert ("seem to be in nl" in capsys.readouterr().err) == is_named
