"""Clips whose transcripts are wrong, and a pitch range and windows that suit the speakers and the sample rate."""

from pathlib import Path

import numpy as np
import pytest

import tenuto
from helpers import TINY_QUICK, stored
from tenuto.checkpoints.pretrained import Pretrained
from tenuto.cli.check import check
from tenuto.config.recipes import load_recipe
from tenuto.data.audio import read_pieces, write_pieces
from tenuto.preparation import screening
from tenuto.training.finetune import configure

RATE = 8000
FORMANTS = dict(zip("aeioumn", (300, 600, 1000, 1500, 2000, 2600, 3300), strict=True))


def write_speech(folder, clips=50, pitch=140, change=lambda texts: texts):
    """Each letter is a tone with a formant of its own. `change` spoils the transcripts."""
    random, time, texts = np.random.default_rng(0), np.arange(560) / RATE, []
    harmonics = np.arange(pitch, 3900, pitch)[:, None]
    tones = {
        letter: (np.sin(2 * np.pi * harmonics * time) / (1 + ((harmonics - formant) / 300) ** 2)).sum(0)
        for letter, formant in FORMANTS.items()
    }
    for index in range(clips):
        texts.append("".join(random.choice(list(FORMANTS), random.integers(16, 30))))
        wave = 0.05 * np.concatenate([tones[letter] for letter in texts[-1]])
        write_pieces(folder / f"{index}.wav", [wave + 1e-3 * random.normal(size=len(wave))], RATE)
    lines = (f"{index}|{text}\n" for index, text in enumerate(change(texts)))
    (folder / "metadata.csv").write_text("".join(lines), encoding="utf-8")
    return folder


def train(data, out, *overrides, steps=1):
    overrides = ["train.estimate_memory=false", *overrides]
    return tenuto.train(TINY_QUICK, data, out, overrides=overrides, steps=steps, device="cpu")


def spoiled(texts):
    texts[3], texts[20] = texts[20], texts[3]
    texts[7] = "aeiou" * 2 + texts[7] + "mnaeioumanemi" * 9
    texts[8] = f"{texts[8]}. {texts[8]}. {texts[8]}."
    return texts


def test_wrong_transcripts_are_left_out_and_listed_and_right_ones_are_not(tmp_path, capsys, monkeypatch):
    assert check([write_speech(tmp_path / "right")], TINY_QUICK, [])["skipped"] == []
    data = write_speech(tmp_path / "wrong", change=spoiled)
    train(data, tmp_path / "run")
    lines = (tmp_path / "run/left_out.txt").read_text(encoding="utf-8").splitlines()
    reasons = {line.split(".wav")[0].split("/")[-1]: line for line in lines}
    assert reasons.keys() == {"3", "20", "7", "8"}
    assert "repeats itself" in reasons["8"]
    assert "does not match its speech" in reasons["20"]
    assert "4 clips, which left_out.txt lists" in " ".join(capsys.readouterr().out.split())

    monkeypatch.setattr(screening, "_find", None)  # the result is cached
    progress = stored(final := train(data, tmp_path / "run", steps=2))["progress"]
    assert len(stored(final)["trained_on"]) + len(progress["held_out"]) == 46
    assert "have changed" not in capsys.readouterr().out
    assert len(check([data], TINY_QUICK, [])["skipped"]) == 4


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda texts: [*texts[1:], texts[0]], "the clip on the next line"),
        (lambda texts: texts[::-1], "belong to other clips"),
        (lambda texts: ["".join(np.random.default_rng(0).permutation(list(each))) for each in texts], "lengths do fit"),
    ],
)
def test_a_corpus_that_cannot_be_aligned_is_refused_with_the_cause(tmp_path, change, cause):
    with pytest.raises(tenuto.TenutoError, match=f"do not match their transcripts.*{cause}"):
        train(write_speech(tmp_path / "clips", change=change), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("pitch", "expected"), [(140, (60, 500)), (72, (47, 500)), (400, (60, 720))])
def test_the_pitch_range_widens_to_cover_the_speakers(tmp_path, pitch, expected):
    final = train(write_speech(tmp_path / "clips", 6, pitch), tmp_path / "run", "audio.n_fft=512", "audio.window=512")
    assert stored(final)["config"]["model"]["decoder"]["pitch_range"] == pytest.approx(expected, rel=0.03)


def test_the_pitch_range_covers_a_speaker_with_few_clips(tmp_path):
    data = [f"{write_speech(tmp_path / 'a', 30)},speaker=a", f"{write_speech(tmp_path / 'b', 2, 400)},speaker=b"]
    final = train(data, tmp_path / "run", "audio.n_fft=512", "audio.window=512")
    assert stored(final)["config"]["model"]["decoder"]["pitch_range"] == pytest.approx((60, 720), rel=0.03)


def test_the_worst_transcript_is_listed_first(tmp_path):
    def shortened(texts):
        return [texts[0][:8], texts[1][:1], *texts[2:]]

    data = write_speech(tmp_path / "clips", 12, change=shortened)
    for name in ("0.wav", "1.wav"):
        write_pieces(data / name, 4 * list(read_pieces(data / "2.wav", RATE)), RATE)
    train(data, tmp_path / "run")
    lines = (tmp_path / "run/left_out.txt").read_text(encoding="utf-8").splitlines()
    assert [Path(line.split(": ")[0]).name for line in lines] == ["1.wav", "0.wav"]


def test_a_window_that_is_too_short_for_the_speaker_is_refused(tmp_path):
    with pytest.raises(tenuto.TenutoError, match=r"too short to show a pitch of 7. Hz.*audio\.n_fft to 512"):
        train(write_speech(tmp_path / "clips", 6, 72), tmp_path / "run")
    base = train(write_speech(tmp_path / "higher", 6), tmp_path / "base")
    with pytest.raises(tenuto.TenutoError, match=r"too short .* Train without --from"):
        tenuto.train(TINY_QUICK, tmp_path / "clips", tmp_path / "run", base=base, device="cpu")


@pytest.mark.parametrize(("rate", "segment"), [(22050, 8192), (44100, 16384)])
def test_a_fine_tunes_segment_follows_the_rate_of_its_pretrained_model(rate, segment):
    config = load_recipe("vocoder_quick", [f"audio.sample_rate={rate}"])
    base = Pretrained("base", "tenuto", config, config.build_task().generator.state_dict())
    assert configure("vocoder_finetune", [], base, gpu=False).data.segment == segment


@pytest.mark.parametrize("recipe", ["vits_quick", "vocoder_quick", "vocoder_large"])
@pytest.mark.parametrize(("rate", "factor"), [(8000, 0.5), (16000, 1), (24000, 1), (32000, 2), (48000, 2), (96000, 4)])
def test_our_recipes_sizes_follow_the_sample_rate(recipe, rate, factor):
    def sizes(config):
        audio = config.audio
        return np.array(
            [audio.n_fft, audio.window, audio.hop, config.data.segment, *config.discriminators.log_stft.windows]
        )

    assert (sizes(load_recipe(recipe, [f"audio.sample_rate={rate}"])) == factor * sizes(load_recipe(recipe))).all()
    assert load_recipe(recipe, [f"audio.sample_rate={rate}", "audio.hop=128"]).audio.hop == 128
    assert load_recipe("hifigan_v1", [f"audio.sample_rate={rate}", "audio.fmax=null"]).audio.hop == 256


@pytest.mark.parametrize("other", ["BEN", "ben.", "\uff42\uff45\uff4e"])
def test_two_spellings_of_a_speaker_are_refused(tmp_path, capsys, other):
    data = [f"{write_speech(tmp_path / str(index), 3)},speaker={name}" for index, name in enumerate(("ben", other))]
    check(data, None, [])
    assert "look like one" in capsys.readouterr().err
    with pytest.raises(tenuto.TenutoError, match="look like one"):
        train(data, tmp_path / "run", "data.held_out=0.01")
