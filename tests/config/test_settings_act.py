"""A setting acts, or is refused."""

import json

import numpy as np
import pytest

import tenuto
from helpers import CPU, TINY, TINY_QUICK, VOCOS, build_voice, crops, speech, tiny
from tenuto.cli import main
from tenuto.config.migration import migrate
from tenuto.config.recipes import load_recipe
from tenuto.config.schema import Config
from tenuto.data.synthetic import babble


@pytest.mark.parametrize("voice", [False, True])
def test_a_stage_without_mel_has_no_other_waveform_loss(voice):
    gan, batch = (build_voice("loss.stft=9"), [speech()]) if voice else (tiny("loss.stft=9").build_step(CPU), crops())
    assert gan(batch, 0, 1e-3)["loss/stft"] > 0
    gan.task.select(("adversarial",))
    assert gan(batch, 1, 1e-3)["loss/stft"] == 0


def test_a_voice_refuses_refinements_and_a_stored_one_still_opens():
    decoder = [each.replace("model.", "model.decoder.") for each in VOCOS]
    with pytest.raises(tenuto.TenutoError, match=r"model\.decoder\.refinements is for vocoders"):
        load_recipe(TINY_QUICK, [*decoder, "model.decoder.refinements=8"])
    config = load_recipe(TINY_QUICK, decoder)
    stored = config.to_dict()
    stored["model"]["decoder"]["refinements"] = 8
    assert Config.from_dict(migrate(stored)) == config


@pytest.mark.parametrize("key", ["stages.pitch.steps", "train.steps", "train.rebuild_steps"])
def test_an_absurd_number_of_steps_is_refused(key):
    with pytest.raises(tenuto.TenutoError, match="the limit is"):
        load_recipe("vits_finetune", [f"{key}={10**20}"])


def test_plan_sizes_a_fine_tune_by_its_base(model, capsys):
    def weights(*arguments):
        assert main(["plan", *map(str, arguments), "--device=cuda", "--memory=6GB", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["parts_mib"]

    tuned, options = weights("vocoder_finetune", "--from", model, "data.segment=2048"), ["data.segment=2048"]
    assert sum(tuned.values()) < sum(weights("vocoder_finetune", *options).values())
    assert main(["plan", str(TINY), "--config", "config.json"]) == 2


def test_vocode_takes_a_mel_of_frames_by_bands(model):
    vocoder = tenuto.load(model, "cpu")
    mel = vocoder.mel(babble(0, 1, 8000))
    assert np.array_equal(vocoder.vocode(mel.T), vocoder.vocode(mel))
