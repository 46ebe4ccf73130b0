"""Nothing leaves the machine unasked, and what is made to be shared holds nothing private."""

import json
import os

import pytest
import safetensors

from helpers import python, train_voice
from tenuto.checkpoints.reader import read_model
from tenuto.cli import main
from tenuto.config.recipes import load_recipe
from tenuto.configs import BUILT_IN


def test_importing_tenuto_turns_telemetry_off_before_onnxruntime_is_loaded():
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    code = "import os, sys, tenuto; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    assert python("-c", code, env=environment).split() == ["1", "False"]


@pytest.mark.parametrize("recipe", BUILT_IN)
def test_no_recipe_names_a_whisper_model(recipe):
    assert load_recipe(recipe).train.whisper is None


def test_an_export_holds_no_test_sentence_path_or_setting_of_training(voices, tmp_path):
    private = "text.test_sentences=[Hello brown dog.]", f"train.whisper={tmp_path}/whisper"
    train_voice(voices, tmp_path / "run", *private, "data.segment=256", steps=1)
    path = tmp_path / "voice.safetensors"
    assert main(["export", str(tmp_path / "run"), "-o", str(path)]) == 0
    assert b"brown dog" not in path.read_bytes()
    assert str(tmp_path).encode() not in path.read_bytes()
    with safetensors.safe_open(path, "pt") as file:
        assert set(json.loads(file.metadata()["tenuto"])["config"]) == {"audio", "model", "text", "delivery", "data"}
    assert read_model(path).config.model == read_model(tmp_path / "run").config.model
