"""Every language that is accepted, tried on the Universal Declaration of Human Rights as gflanguages has it."""
# ruff: noqa: RUF001

import json
import unicodedata
from dataclasses import replace
from functools import cache

import pytest

import tenuto
from helpers import TINY_VOICE, write_voices
from tenuto.checkpoints.reader import read_model
from tenuto.cli import main
from tenuto.data.text.espeak import phonemise as plain_espeak
from tenuto.data.text.normalising import normalise
from tenuto.data.text.phonemes import UNREADABLE, phonemise, phonemiser_of
from tenuto.data.text.vocabulary import TextError, tidy

espeak = pytest.importorskip("piper.phonemize_espeak", reason="needs the phonemes extra")
VOICES = sorted(path.name.lower() for path in (espeak.ESPEAK_DATA_DIR / "lang").rglob("*") if path.is_file())
VOWELS = set("aeiouyæøœɐɑɒɔəɘɛɜɤɨɪɯɵʉʊʌʏɚɝᵻεA\u0329")
# Where there is no sample in the language and its usual script, that of a related language stands in.
SAMPLES = {
    **dict.fromkeys(("py", "xex"), "la_Latn"),
    **{"bpy": "bn_Beng", "cmn": "zh_Hans", "grc": "el_Grek", "kok": "mr_Deva", "ltg": "lv_Latn", "mn": "mn_Cyrl"},
    **{"ms": "zlm_Latn", "nci": "nhn_Latn", "nog": "ru_Cyrl", "smj": "sv_Latn"},
}
INVENTED = {
    "piqd": "tlhIngan maH",
    "qdb": "oye beltalowda",
    "qya": "elen síla lúmenn omentielvo",
    "sjn": "mae govannen mellon",
}
UNSPACED = {"am": 3, "cmn": 5, "ja": 4, "th": 3, "yue": 7}  # the most symbols for each letter


@cache
def languages():
    return pytest.importorskip("gflanguages", reason="needs the dev extra").LoadLanguages()


def sample(code):
    if code in INVENTED:
        return INVENTED[code]
    own = [each for each in languages().values() if each.language == code and each.sample_text.tester]
    texts = (languages()[SAMPLES[code]] if code in SAMPLES else max(own, key=lambda each: each.population)).sample_text
    return tidy(f"{texts.styles} {texts.tester} {texts.specimen_36}")


def read(text, language):
    if library := {"ja": "pyopenjtalk", "th": "tltk"}.get(language):
        pytest.importorskip(library, reason="needs the japanese and thai extras")
    return phonemise(normalise(text, language, for_phonemes=True), language, phonemiser_of(language))


def faults(symbols, text, code):
    """A spelt letter adds a word and many symbols. Some languages have prepositions without a vowel."""
    words, letters = symbols.split(), sum(unicodedata.category(each)[0] in "LM" for each in text)
    checks = {
        "lost letters": len(symbols) < letters,
        "spelt letters": len(symbols) > UNSPACED.get(code, 4) * letters,
        "added words": code not in UNSPACED and len(words) > 1.15 * len(text.split()),
        "lost vowels": sum(len(word) > 2 and not VOWELS & set(word) for word in words) > 0.03 * len(words),
    }
    return [name for name, failed in checks.items() if failed]


@pytest.mark.parametrize("voice", VOICES)
def test_a_language_is_read_or_refused(voice):
    code = voice.split("-")[0]
    if code in UNREADABLE:
        with pytest.raises(tenuto.TenutoError, match=r"text\.symbols=characters"):
            phonemiser_of(voice)
    else:
        assert not faults(read(sample(code), voice), sample(code), code)


@pytest.mark.parametrize("code", ["ar", "he", *(code for code in UNREADABLE if code != "my")])  # Burmese crashes it
def test_plain_espeak_fails_where_it_is_not_used(code):
    assert faults(plain_espeak(sample(code), code), sample(code), code)


@pytest.mark.parametrize(
    ("language", "words"),
    [
        ("zh", "妈 麻 马 骂 吗"),
        ("yue", "詩 史 試 時 市 事"),
        ("vi", "ma má mà mả mã mạ"),
        ("th", "ปา ป่า ป้า ป๊า ป๋า"),
        ("ja", "箸が 橋が 端が"),
        ("he", "סַפָּר סֵפֶר"),
        ("ar", "حالُكِ حالُكَ"),
        ("zh", "二〇二四 二二四"),
    ],
)
def test_tones_and_vowel_marks_tell_words_apart(language, words):
    assert len({read(word, language) for word in words.split()}) == len(words.split())


@pytest.mark.parametrize(
    ("text", "language", "cure"),
    [
        ("我用iPhone。", "zh", "own letters"),
        ("יש 3 ילדים", "he", "own letters"),
        ("שָׁלוֹם חתול", "he", "all words or to none"),
    ],
)
def test_a_word_that_a_phonemiser_would_drop_costs_its_clip(text, language, cure):
    with pytest.raises(TextError, match=cure):
        read(text, language)


TEXTS = {
    "ar": "كيف حالك؟ ذهب الولد.",
    "et": "Kott on pani all.",
    "he": "החתול ישן על הכיסא",
    "ja": "雨が降る。本当？",
    "ky": "Чоң шаар.",
    "th": "ฉันชอบข้าว ไหม?",
    "zh": "他爱看书，女儿呢？好。",
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """One voice of all those languages, each with its own speaker."""
    pytest.importorskip("onnx", reason="needs the onnx extra")
    for language, text in TEXTS.items():
        read(text, language)
    folder = tmp_path_factory.mktemp("languages")
    clips = write_voices(folder / "clips", 2 * len(TEXTS), seconds=(1, 1.2))
    rows = (f"{index}|of {code}|{code}|{TEXTS[code]}\n" for index, code in enumerate(2 * [*TEXTS]))
    (clips / "metadata.csv").write_text("audio|speaker|language|text\n" + "".join(rows), encoding="utf-8")
    tenuto.train(TINY_VOICE, clips, folder / "run", steps=1, overrides=["text.symbols=espeak"], device="cpu")
    with pytest.MonkeyPatch.context() as patch:  # the graph is the same for every language, and slow to export
        patch.setattr("tenuto.export.piper.verified_onnx", lambda *_: b"")
        assert main(["export", str(folder / "run"), "-o", str(folder / "v.onnx")]) == 0
    return folder


@pytest.mark.parametrize("language", TEXTS)
def test_pipers_runtime_gives_the_ids_of_training(exported, language):
    from piper.voice import PiperConfig, PiperVoice

    settings = json.loads((exported / f"v.{language}.onnx.json").read_text(encoding="utf-8"))
    piper = PiperVoice(None, PiperConfig.from_dict(settings))
    if language == "zh":
        piper._chinese_phonemizer = without_g2pw(["ta1 ai4 kan4 shu1 - nu:3 er2 ne5 -", "hao3 -"])
    theirs = [id for line in piper.phonemize(TEXTS[language]) for id in piper.phonemes_to_ids(line)]
    assert theirs == read_model(exported / "run").vocabulary.ids(read(TEXTS[language], language))
    assert settings["default_speaker_id"] == settings["speaker_id_map"][f"of {language}"]
    assert (exported / f"v.{language}.tokens.txt").exists() == (language in ("et", "ky"))


def without_g2pw(sentences):
    """Piper's Chinese phonemiser, given the syllables that it would get from the network that it downloads."""
    pytest.importorskip("sentence_stream", reason="needs the dev extra")
    from piper.phonemize_chinese import ChinesePhonemizer

    phonemiser, remaining = object.__new__(ChinesePhonemizer), iter(sentences)
    phonemiser.g2p = lambda _: [[None if each == "-" else each for each in next(remaining).split()]]
    return phonemiser


def test_the_export_maps_a_symbol_that_was_never_heard(exported):
    table = json.loads((exported / "v.et.onnx.json").read_text(encoding="utf-8"))["phoneme_id_map"]
    assert "!" not in read_model(exported / "run").vocabulary.symbols
    assert table["!"] == table["."]


def test_a_stored_voice_keeps_the_phonemiser_that_it_was_trained_with(exported):
    new = read_model(exported / "run").vocabulary
    stored = replace(new, phonemisers={}, languages=["zh"])
    assert [phonemiser_of(code, stored) for code in ("zh", "he")] == ["espeak", "hebrew"]
    voice = tenuto.load(exported / "run", "cpu")
    assert voice.symbols("书", speaker="of zh") == ["shu1"]
    assert len(voice.symbols("החתול ישן. על הכיסא?", speaker="of he")) == 2
