"""A fine-tuned voice and its base's language, a corpus in the wrong language, and the verdict on a run."""

import pytest

import tenuto
from helpers import train_voice
from tenuto.cli import main
from tenuto.data.synthetic import write_corpus
from tenuto.training.selection import verdict

pytest.importorskip("piper", reason="needs the phonemes extra")

ENGLISH = "Her brother has a goat, and the water is rather hot after dinner."
GERMAN = "Mein Bruder hat eine Ziege, und das Wasser ist heute ziemlich warm."
QUICK = "text.symbols=espeak", "train.estimate_memory=false", "train.steps=1"


def corpus(folder, text, language):
    write_corpus(folder, 6, 1.6, 8000)
    (folder / "metadata.csv").write_text("".join(f"babble_00{index}|{text}\n" for index in range(6)), encoding="utf-8")
    return f"{folder},language={language}" if language else folder


@pytest.fixture(scope="module")
def british(tmp_path_factory):
    folder = tmp_path_factory.mktemp("british")
    return train_voice(corpus(folder / "clips", ENGLISH, "en"), folder / "run", *QUICK)


def test_a_voice_keeps_its_bases_accent_unless_told_otherwise(british, tmp_path, capsys):
    data, learnt = corpus(tmp_path / "clips", ENGLISH, "en_US"), tenuto.load(british).symbols(ENGLISH)
    assert tenuto.load(train_voice(data, tmp_path / "kept", *QUICK, base=british)).symbols(ENGLISH) == learnt
    assert "phonemes for en, so the clips in en-us get those" in capsys.readouterr().out
    assert train_voice(data, tmp_path / "kept", *QUICK[:2], steps=2)
    changed = train_voice(data, tmp_path / "changed", *QUICK, "text.language=en-us", base=british)
    assert tenuto.load(changed).symbols(ENGLISH) != learnt


def test_a_voice_tuned_to_another_language_still_takes_its_bases(british, tmp_path, capsys):
    voice = tenuto.load(train_voice(corpus(tmp_path / "clips", GERMAN, "de"), tmp_path / "run", *QUICK, base=british))
    assert "seem to be in" not in capsys.readouterr().err
    assert voice.languages == ["de", "en"]
    assert voice.symbols(ENGLISH, language="en") == tenuto.load(british).symbols(ENGLISH) != voice.symbols(ENGLISH)
    assert voice.say(ENGLISH, language="en").any()


def test_transcripts_in_another_language_are_refused_unless_the_command_names_it(british, tmp_path, capsys):
    data = corpus(tmp_path / "clips", GERMAN, None)
    with pytest.raises(tenuto.TenutoError, match="read as en, but seem to be in de"):
        train_voice(data, tmp_path / "run", *QUICK, "data.held_out=0.01", base=british)
    assert not (tmp_path / "run").exists()
    train_voice(f"{data},language=en", tmp_path / "run", *QUICK, "data.held_out=0.01", base=british)
    assert "read as en, but seem to be in de" in capsys.readouterr().err
    assert main(["check", str(data)]) == 0
    assert "seem to be in de. Write --data PATH,language=de" in capsys.readouterr().out


def test_a_voice_of_characters_is_refused_another_language_too(tmp_path):
    with pytest.raises(tenuto.TenutoError, match="read as en, but seem to be in de"):
        base = train_voice(corpus(tmp_path / "english", ENGLISH, "en"), tmp_path / "base", steps=1)
        train_voice(corpus(tmp_path / "german", GERMAN, None), tmp_path / "run", "data.held_out=0.01", base=base)


def test_a_run_that_had_no_comma_resumes_when_its_pauses_become_commas(tmp_path, capsys):
    train_voice(corpus(tmp_path / "clips", "We waited nobody came.", "en"), tmp_path / "run", *QUICK)
    data = corpus(tmp_path / "clips", "We waited\u2026 nobody came.", "en")
    assert "," in tenuto.load(train_voice(data, tmp_path / "run", *QUICK[:2], steps=2)).symbols("We, nobody.")[0]
    assert "It learns the comma" in capsys.readouterr().out


def test_check_gives_the_pitch_and_says_that_no_question_is_asked(tmp_path, capsys):
    data = corpus(tmp_path, "It costs $4.", "en")
    assert main(["check", data, "--recipe", "vits", "text.symbols=espeak", "audio.hop_length=256"]) == 0
    printed = capsys.readouterr().out
    assert "it will say a question as a statement" in printed
    assert 94 < int(printed.split("\npitch")[1].split()[0]) < 264  # the range of the synthetic speech


@pytest.mark.parametrize(
    ("scores", "is_voice", "words"),
    [
        ({"val/wer": 0.88, "val/tts_mos": 3.4}, True, ["is unintelligible", "88%", "vits_quick", "rough"]),
        ({"val/wer": 0.04, "val/tts_mos": 4.2, "val/mos": 2.0}, True, ["is clear", "good"]),
        ({"val/mos": 4.2}, True, ["understood was not measured"]),
        ({"val/mel": 0.2}, False, ["sounds was not measured"]),
    ],
)
def test_the_verdict_says_only_what_was_measured(scores, is_voice, words):
    assert all(word in verdict(scores, is_voice) for word in words)
