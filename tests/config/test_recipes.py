"""Recipes, overrides and the command line's answers to bad input."""

import re

import pytest
import torch

from helpers import CPU, ROOT, TINY, crops, python
from tenuto.cli import main
from tenuto.config.recipes import known_keys, load_recipe
from tenuto.config.schema import Config
from tenuto.config.stages import StageConfig
from tenuto.configs import BUILT_IN
from tenuto.runtime.devices import pick_device, pick_precision
from tenuto.runtime.messages import TenutoError


@pytest.mark.parametrize("name", [name for name in BUILT_IN if not load_recipe(name).is_voice])
def test_every_recipe_steps_and_survives_storage(name):
    config = load_recipe(name)
    assert Config.from_dict(config.to_dict()) == config
    narrow = [f"discriminators.{family}.width=0.02" for family in config.discriminators.enabled]
    gan = load_recipe(name, [*narrow, "model.channels=64", "train.reconstruction_steps=0"]).build_step(CPU)
    metrics = gan(crops(1, 2560), 0, 1e-4)
    assert metrics["loss/adversarial"] > 0
    assert not metrics["skipped"]


def test_later_layers_win(tmp_path):
    (tmp_path / "a.yaml").write_text("base: hifigan_v3\ntrain: {seed: 5, steps: 7}", encoding="utf-16")
    (tmp_path / "b.yaml").write_text("base: a.yaml\r\ntrain:\r\n  seed: 6\r\n", encoding="utf-8-sig")
    config = load_recipe(tmp_path / "b.yaml", ["optimizer.learning_rate=1e-4", "discriminators.msd=null"])
    assert config.differences(load_recipe("hifigan_v3")) == {
        "discriminators.msd.scales": "null -> 3",
        "discriminators.msd.weight": "null -> 1.0",
        "discriminators.msd.width": "null -> 1.0",
        "optimizer.learning_rate": "0.0001 -> 0.0002",
        "train.seed": "6 -> 1234",
        "train.steps": "7 -> 2500000",
    }


def test_another_kind_of_generator_starts_from_its_own_defaults():
    model = load_recipe("hifigan_v2", ["model.blocks=3", "model.kind=vocos"]).model
    assert (model.kind, model.blocks, model.channels) == ("vocos", 3, 512)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "train:\n  seed: 1\n  precison: bf16",
            "r.yaml:4: there is no key train.precison. Did you mean train.precision?",
        ),
        ("batch_size: 3", "r.yaml:2: there is no key batch_size. Did you mean train.batch_size?"),
        ("model:\n  chanels: 3", "r.yaml:3: there is no key model.chanels. Did you mean model.channels?"),
        ("train:\n  steps: many", "r.yaml:3: train.steps is 'many', but should be a valid integer"),
        ("train:\n  steps: ${oc.env:SHLVL}", "r.yaml:3: train.steps is '${oc.env:SHLVL}'"),
        ("train:\n\tsteps: 3", "r.yaml:3: "),
        ("train: {seed: 1}\ntrain: {steps: 2}", "r.yaml:3: found duplicate key train"),
        ("train: 3", "r.yaml:2: train is 3, but should be a section"),
        ("train.steps: 3", "r.yaml:2: write train.steps"),
        ("model: {kind: wavenet}", "r.yaml:2: model.kind must be one of hifigan, bigvgan, vocos"),
    ],
)
def test_a_bad_recipe_names_its_line(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(f"base: hifigan_v1\n{text}\n", encoding="utf-8")
    with pytest.raises(TenutoError, match=re.escape(message)):
        load_recipe(tmp_path / "r.yaml")


def test_a_circle_of_bases_is_refused(tmp_path):
    (tmp_path / "r.yaml").write_text("base: r.yaml", encoding="utf-8")
    with pytest.raises(TenutoError, match="extends itself"):
        load_recipe(tmp_path / "r.yaml")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("hifigan_v1 trian.seed=3", "no key trian.seed. Did you mean train.seed?"),
        ("hifigan_v1 train.precision=half", "should be 'auto', 'fp32', 'tf32', 'bf16' or 'fp16'"),
        ("hifigan_v1 optimizer.learning_rate=.nan", "finite"),
        ("hifigan_v1 model.strides=[8,8,4,2]", "multiply to 512, not to audio.hop, 256"),
        ("hifigan_v1 model.strides=[8,", "not valid YAML"),
        ("hifigan_v1 audio.sample_rate=8000", "audio.fmax=null"),
        ("hifigan_v1 data.segment=8000", "multiple of audio.hop"),
        ("hifigan_v1 discriminators.mpd.periods=[]", "one or more periods"),
        ("hifigan_v1 text.symbols=espeak", "text.symbols is for voices"),
        ("hifigan_v1 --data .,language=de", "a vocoder has no languages"),
        ("hifigan_v1 data.balance=speaker", "finds only one speaker"),
        ("hifigan_v1 data.balance=language", "Set data.balance to speaker"),
        ("hifigan_v1 data.augment=true data.mels=mels", "not the mels of data.mels"),
        ("vits data.augment=true", "data.augment is for vocoders"),
        ("vits model.decoder.chanels=3", "Did you mean model.decoder.channels?"),
        ("vits audio.hop=128", "model.decoder.strides multiply to 256"),
        ("vits", "it has no babble_000.txt beside it"),
        ("vits --data absent,lang=de", "write PATH,speaker=NAME,language=CODE"),
        ("hifigan_v1 fast", "key=value"),
        ("hifigan_v1 --steps 5 train.steps=6", "given twice"),
        ("hifigan_v1 --batch-size 0", "greater than 0"),
        ("hifigan_v1 --time 10", "Give it a unit"),
        ("hifigan_v1 --device tpu", "no device 'tpu'"),
        ("hifigan_v1 --epochs 3", "Unrecognised arguments: --epochs 3"),
        ("hifigan_v1 --validation a --validation b", "only once"),
        ("hifigan_v1 --data absent", "absent does not exist"),
        ("vocoder_quik", "Did you mean vocoder_quick?"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_no_trace(corpus, tmp_path, capsys, arguments, message):
    assert main(["train", *arguments.split(), "--data", str(corpus), "--out", str(tmp_path / "run")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert not (tmp_path / "run").exists()


def test_overrides_may_stand_anywhere(corpus, tmp_path):
    run = tmp_path / "run"
    words = ["train", TINY, "train.seed=3", "--data", corpus, "loss.mel=9", "--out", run, "--steps", 1, "train.ema=0.5"]
    assert main([str(word) for word in words]) == 0
    assert load_recipe(run / "config.yaml") == load_recipe(
        TINY, ["train.seed=3", "loss.mel=9", "train.ema=0.5", "train.steps=1"]
    )


def test_help_does_not_import_torch():
    code = (
        "import sys, tenuto.cli\ntry: tenuto.cli.main(['train', '--help'])\nfinally: assert 'torch' not in sys.modules"
    )
    assert "hifigan_v1" in python("-c", code)


@pytest.mark.parametrize(
    ("cards", "capability", "apple", "device", "precision"),
    [
        (2, 8, False, "cuda:0", "bf16"),
        (1, 7, False, "cuda:0", "fp16"),
        (0, 0, True, "mps", "fp32"),
        (0, 0, False, "cpu", "fp32"),
    ],
)
def test_automatic_device_and_precision(monkeypatch, cards, capability, apple, device, precision):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cards > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["compute_70"])
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: apple)
    assert pick_device() == torch.device(device)
    assert pick_precision("auto", pick_device()) == precision


def test_the_manual_lists_exactly_the_keys_that_exist():
    keys = set(known_keys())
    leaves = {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}
    leaves = {"model.decoder" if key.startswith("model.decoder.") else key for key in leaves}
    leaves = {re.sub(r"^discriminators\.\w+\.(?=width|weight)", "discriminators.NAME.", key) for key in leaves}
    leaves = leaves - {"stages"} | set(known_keys(StageConfig, prefix="stages.NAME."))
    manual = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^\| `(\w+\.[\w.]+)` \|", manual, re.MULTILINE)) == leaves


@pytest.mark.parametrize(
    ("alias", "key", "value"),
    [
        ("audio.n_mels", "audio.bands", 64),
        ("audio.win_length", "audio.window", 800),
        ("audio.hop_length", "audio.hop", 128),
        ("data.segment_size", "data.segment", 4096),
        ("optimizer.lr", "optimizer.learning_rate", 0.5),
    ],
)
def test_a_key_works_under_both_its_names_but_not_under_both_at_once(tmp_path, alias, key, value):
    (section, other_name), name, recipe = alias.split("."), key.split(".")[1], tmp_path / "r.yaml"
    expected = load_recipe("vocos", [f"{key}={value}"])
    assert getattr(getattr(expected, section), name) == value
    assert load_recipe("vocos", [f"{alias}={value}"]) == expected
    recipe.write_text(f"base: vocos\n{section}:\n  {other_name}: {value}\n", encoding="utf-8")
    assert load_recipe(recipe) == expected
    assert getattr(getattr(load_recipe(recipe, [f"{key}={value // 2 or 1}"]), section), name) != value
    recipe.write_text(f"base: vocos\n{section}:\n  {name}: {value}\n  {other_name}: {value}\n", encoding="utf-8")
    with pytest.raises(TenutoError, match=rf"r\.yaml:4: {alias} and {key} are two names for the same key"):
        load_recipe(recipe)
    with pytest.raises(TenutoError, match="given twice"):
        load_recipe("vocos", [f"{alias}={value}", f"{key}=1"])


@pytest.mark.parametrize(
    ("recipe", "typed", "meant"),
    [
        ("hifigan_v1", "train.lr", "optimizer.lr"),
        ("hifigan_v1", "train.num_workers", "data.workers"),
        ("hifigan_v1", "audio.sr", "audio.sample_rate"),
        ("hifigan_v1", "audio.hop_size", "audio.hop"),
        ("hifigan_v1", "model.upsample_rates", "model.strides"),
        ("vits", "model.upsample_rates", "model.decoder.strides"),
    ],
)
def test_another_trainers_key_suggests_ours(recipe, typed, meant):
    with pytest.raises(TenutoError, match=re.escape(f"Did you mean {meant}?")):
        load_recipe(recipe, [f"{typed}=1"])


def test_an_fmax_that_was_set_for_another_sample_rate_gets_a_warning(tmp_path, capsys):
    (own := tmp_path / "own.yaml").write_text("model: {kind: hifigan}\naudio: {sample_rate: 24000}", encoding="utf-8")
    stored = load_recipe("hifigan_v1", ["audio.fmax=8000", "audio.sample_rate=48000"]).to_dict()
    load_recipe("hifigan_v1", inherit=lambda _: stored)
    load_recipe("hifigan_v1", ["audio.sample_rate=16000"])
    load_recipe("hifigan_v1", ["audio.sample_rate=48000", "audio.fmax=8000"])
    load_recipe("hifigan_v1", ["audio.sample_rate=48000", "audio.fmax=null"])
    for name in BUILT_IN:
        load_recipe(name)
    assert not capsys.readouterr().err
    load_recipe("hifigan_v1", ["audio.sample_rate=48000"])
    assert "audio.fmax is still 8000 at 48,000 Hz" in capsys.readouterr().err
    load_recipe(own)
    assert "audio.fmax is still 8000 at 24,000 Hz" in capsys.readouterr().err
