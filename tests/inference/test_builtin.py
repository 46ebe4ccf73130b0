"""builtin:vocoder has trained weights, and goes wherever a model does."""

import numpy as np
import soundfile

import tenuto
from tenuto.checkpoints.reader import read_model
from tenuto.checkpoints.upstream.source import BUILTIN, BUILTIN_FILE
from tenuto.cli import main
from tenuto.data.synthetic import babble


def test_it_copies_speech_far_better_than_an_untrained_network():
    vocoder, config = tenuto.load(BUILTIN, "cpu"), read_model(BUILTIN).config
    untrained = tenuto.Vocoder(config.model.build(config.audio).requires_grad_(False), config.audio)
    mel = vocoder.mel(babble(0, 2, vocoder.sample_rate))
    ours, chance = (np.abs(each.mel(each.vocode(mel)) - mel).mean() for each in (vocoder, untrained))
    assert ours < 0.7 * chance
    assert BUILTIN_FILE.stat().st_size <= 5e6


def test_the_commands_take_it(corpus, tmp_path, capsys):
    clip, run = corpus / "babble_000.wav", tmp_path / "run"
    tuning = ["train", "vocoder_finetune", "--from", BUILTIN, "--data", corpus, "--out", run, "train.mos=false"]
    for command in (
        ["vocode", BUILTIN, clip, "-o", tmp_path / "copy.wav"],
        ["mel", BUILTIN, corpus, "-o", tmp_path / "mels"],
        ["export", BUILTIN, "-o", tmp_path / "copy.safetensors"],
        [*tuning, "--steps", 2, "train.discriminator_warmup_steps=1"],
        [*tuning, "--steps", 3],
    ):
        assert main(list(map(str, command))) == 0
    assert soundfile.info(tmp_path / "copy.wav").samplerate == 22050
    assert "134 of the generator's 134 tensors" in capsys.readouterr().out
