"""What has been released: the Python API, flags and config keys that the docs show, and stored runs and exports."""

import inspect
import json
import shutil
from typing import get_args

import numpy as np
import pytest
import torch

import tenuto
from helpers import ROOT, stored, write_voices
from tenuto import cli
from tenuto.checkpoints.progress import read_metrics
from tenuto.config.recipes import known_keys, load_recipe
from tenuto.config.schema import ALIASES
from tenuto.config.stages import Loss, StageConfig
from tenuto.configs import BUILT_IN
from tenuto.data.synthetic import babble, write_corpus
from tenuto.inference.module import VocoderModule
from tenuto.inference.vocoder import Vocoder
from tenuto.inference.voice import Voice

RELEASED = ROOT / "tests" / "released"
METHODS = {
    Vocoder: ("mel", "vocode", "stream", "module"),
    VocoderModule: ("mel", "forward"),
    Voice: ("say", "stream", "convert", "convert_stream"),
}


def interface():
    """Each promise as a line. A parameter's place counts only if it can be given by place."""
    lines = [f"tenuto.{name}" for name in tenuto.__all__]
    functions = [tenuto.load, tenuto.train, *(getattr(kind, name) for kind in METHODS for name in METHODS[kind])]
    for function in functions:
        for place, each in enumerate(inspect.signature(function).parameters.values()):
            default = "" if each.default is each.empty else f"={each.default!r}"
            lines.append(
                f"{function.__qualname__} {'*' if each.kind is each.KEYWORD_ONLY else place} {each.name}{default}"
            )
    for command, parser in cli._parser()._subparsers._group_actions[0].choices.items():
        for action in parser._actions:
            lines += [f"tenuto {command} {flag}" for flag in action.option_strings or [action.metavar]]
    keys = [*known_keys(), *known_keys(StageConfig, prefix="stages.NAME."), *ALIASES]
    lines += [f"stage loss {name}" for name in get_args(Loss)]
    return sorted({*lines, *(f"key {key}" for key in keys), *(f"recipe {name}" for name in BUILT_IN)})


def test_what_the_released_docs_show_still_exists():
    assert not set((RELEASED / "interface.txt").read_text(encoding="utf-8").splitlines()) - set(interface())


@pytest.mark.parametrize("recipe", BUILT_IN)
def test_a_built_in_recipe_is_the_same_on_a_gpu(recipe):
    assert load_recipe(recipe, gpu=True) == load_recipe(recipe)


def test_a_recipes_gpu_section_takes_the_same_keys(tmp_path):
    section = "{train: {batch_size: 5}, stages: {pitch: {steps: 7}}}"
    (tmp_path / "mine.yaml").write_text(f"base: vits_finetune\ngpu: {section}\n", encoding="utf-8")
    on_cpu, on_gpu = (load_recipe(tmp_path / "mine.yaml", gpu=gpu) for gpu in (False, True))
    assert (on_cpu.train.batch_size, on_gpu.train.batch_size, on_gpu.stages["pitch"].steps) == (2, 5, 7)


def sound_of(model, converts):
    if isinstance(model, Vocoder):
        assert (model.sample_rate, model.audio.hop) == (8000, 32)
        return model.vocode(babble(0, 1, 8000))
    if not converts:
        return model.say("Hello there.", speaker="ben")
    assert (model.speakers, model.languages, model.converts) == (["anna", "ben", "cyrus"], ["en-us", "fa"], True)
    return np.concatenate([model.say("Hello there.", speaker="ben"), model.convert(babble(0, 1, 8000), "anna", "ben")])


def assert_sounds_like(sound, pinned):
    expected = json.loads(pinned.read_text(encoding="utf-8"))
    assert len(sound) == expected["samples"]
    # Rounding differs between CPUs, and moves a source-filter model's pulses a little.
    np.testing.assert_allclose(
        sound[:: len(sound) // 50], expected["probe"], atol=2e-3 if "quick" in str(pinned) else 1e-5
    )


@pytest.mark.parametrize("pinned", sorted(RELEASED.glob("*/sound.json")), ids=lambda path: path.parent.name)
def test_a_released_run_sounds_the_same(pinned):
    run = pinned.parent
    assert_sounds_like(sound_of(tenuto.load(run, "cpu"), converts=not run.name.endswith("v4")), pinned)


@pytest.mark.parametrize("name", ["vits_quick.safetensors", "voice.en-us.onnx"])
def test_a_released_export_sounds_the_same(name):
    if name.endswith(".onnx"):
        pytest.importorskip("onnx", reason="needs the onnx extra")
    sound = sound_of(tenuto.load(RELEASED / "exports_v4" / name, "cpu"), converts=False)
    assert_sounds_like(sound, RELEASED / "exports_v4" / f"{name}.sound.json")


@pytest.mark.parametrize("pinned", sorted(RELEASED.glob("*/resumed.json")), ids=lambda path: path.parent.name)
def test_a_released_run_goes_on_as_it_did_in_its_release(tmp_path, pinned):
    """The file holds the learning rates and the losses that the release logged when it resumed this run."""
    run, expected = shutil.copytree(pinned.parent, tmp_path / "run"), json.loads(pinned.read_text(encoding="utf-8"))
    is_vocoder = pinned.parent.name.startswith("voco")
    write_corpus(tmp_path / "clips", 5, 0.5, 8000) if is_vocoder else write_voices(tmp_path / "clips")
    tenuto.train(run / "config.yaml", tmp_path / "clips", run, steps=expected[-1]["step"], device="cpu")
    lines = [line for line in read_metrics(run) if "learning_rate" in line]
    for line, then in zip(lines, expected, strict=True):
        assert line["learning_rate"] == pytest.approx(then["learning_rate"], rel=1e-9)
        assert {name: line[name] for name in then} == pytest.approx(then, rel=0.01)


def test_a_released_run_that_stopped_in_a_control_stage_resumes(tmp_path):
    run = shutil.copytree(RELEASED / "control_v3", tmp_path / "run")
    before = stored(run / "checkpoints/step_00000004.pt")["state"]
    arguments = run / "config.yaml", write_voices(tmp_path / "clips"), run
    after = stored(tenuto.train(*arguments, steps=5, device="cpu"))["state"]
    assert before["control"]
    for name, held in before["control"].items():  # the control has ended, and its change is undone
        assert torch.equal(after["generator"][name], held)
    assert any(change.any() for change in after["control"].values())
    assert stored(tenuto.train(*arguments, steps=11, device="cpu"))["progress"]["step"] == 11


@pytest.mark.parametrize("name", ["vocoder_v1", "voice_v1", "vocoder_v2", "voice_v2", "vocoder_v3"])
def test_a_released_run_resumes(tmp_path, capsys, name):
    run = shutil.copytree(RELEASED / name, tmp_path / "run")
    write_voices(tmp_path / "clips") if "voice" in name else write_corpus(tmp_path / "clips", 5, 0.5, 8000)
    before = stored(run / "checkpoints/step_00000004.pt")
    after = stored(tenuto.train(run / "config.yaml", tmp_path / "clips", run, steps=5, device="cpu"))
    assert before["format_version"] == int(name[-1])
    assert "Resuming at step 4" in capsys.readouterr().out
    for optimizer in ("generator_optimizer", "discriminator_optimizer"):
        assert {moments["step"].item() for moments in after["state"][optimizer].values()} == {5}
    for key, weight in before["state"]["generator"].items():
        assert (after["state"]["generator"][key] - weight).abs().max() < 0.01  # one step on from there
