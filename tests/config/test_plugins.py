"""A researcher's own generator, discriminator and loss, from a file outside the package."""

import hashlib
import json
import shutil
import textwrap

import numpy as np
import pytest
import torch

import tenuto
from helpers import CPU, ROOT, TINY, VOCABULARY, crops, speech, stored, tiny, train, train_voice
from tenuto.cli import _parser, main
from tenuto.config import plugins
from tenuto.config.recipes import load_recipe
from tenuto.data.synthetic import babble, write_corpus
from tenuto.runtime.messages import TenutoError
from tenuto.training.logs import read_metrics

PLUGIN, RECIPE = ROOT / "examples/own_generator.py", ROOT / "examples/own_generator.yaml"
FREEZE = "        layers[0].requires_grad_(False)\n        super().__init__(layers,"
GENERATOR = """
from dataclasses import dataclass
from typing import Literal

import torch
from tenuto.models.base import Generator

CACHE = {{}}

class Mine(Generator):
    context = 0

    def __init__(self, audio):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv1d(audio.bands, audio.hop, 1), torch.nn.BatchNorm1d(audio.hop)
        self.gain = torch.nn.Parameter(torch.tensor(0.5))
        {in_constructor}

    def forward(self, mel):
        x = self.gain * self.norm(self.conv(mel))
        {in_forward}
        return x.transpose(1, 2).flatten(1).float().tanh()

@dataclass(frozen=True)
class MineConfig:
    kind: Literal["mine"] = "mine"

    def build(self, audio):
        return Mine(audio)
"""


def write_generator(folder, in_constructor="", in_forward=""):
    (folder / "mine.py").write_text(GENERATOR.format(**locals()), encoding="utf-8")
    return folder / "mine.py"


@pytest.fixture(scope="module")
def example_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    write_corpus(folder / "clips", clips=5, seconds=0.5, sample_rate=22050)
    command = ["train", RECIPE, "--plugin", PLUGIN, "--data", folder / "clips", "--out", folder / "run", "--steps", 3]
    assert main([*map(str, command), "--device", "cpu"]) == 0
    return folder / "run"


def test_the_example_trains_with_all_three_parts_and_resumes(example_run):
    (logged,) = (line for line in read_metrics(example_run) if "loss/mel" in line)
    assert logged["loss/level"] > 0
    assert 0 <= logged["accuracy/envelope0"] <= 1
    before = stored(example_run / "checkpoints/final.pt")["state"]
    clips = example_run.parent / "clips"
    after = stored(tenuto.train(RECIPE, clips, example_run, steps=4, device="cpu", plugin=PLUGIN))["state"]
    for network, key in (("generator", "layers.0.weight"), ("discriminators", "envelope0.layers.0.weight")):
        assert 0 < (before[network][key] - after[network][key]).abs().max() < 1e-3


def test_the_example_is_short():
    assert len((PLUGIN.read_text(encoding="utf-8") + RECIPE.read_text(encoding="utf-8")).splitlines()) < 80


def test_the_other_commands_and_python_open_it_with_its_plugin(example_run, tmp_path, capsys):
    clip = example_run.parent / "clips/babble_000.wav"
    for command in (
        ["vocode", example_run, clip, "-o", tmp_path / "out.wav"],
        ["export", example_run, "-o", tmp_path / "own.safetensors"],
        ["plan", RECIPE, "--json"],
    ):
        capsys.readouterr()
        assert main([*map(str, command), "--plugin", str(PLUGIN)]) == 0
    assert json.loads(capsys.readouterr().out)["batch_size"] == 4
    wave = babble(0, 1, 22050)
    trained, exported = (
        tenuto.load(each, "cpu", plugin=PLUGIN) for each in (example_run, tmp_path / "own.safetensors")
    )
    np.testing.assert_allclose(trained.vocode(wave), exported.vocode(wave), atol=1e-5)
    with pytest.raises(TenutoError, match="--plugin"):
        tenuto.load(tmp_path / "own.safetensors")


def test_every_command_takes_a_plugin():
    for parser in _parser()._subparsers._group_actions[0].choices.values():
        assert "--plugin" in parser._option_string_actions


def test_without_its_plugin_a_run_is_refused_and_left_as_it_is(example_run, capsys):
    files = sorted(example_run.rglob("*.pt"))
    with pytest.raises(TenutoError, match=r"generator 'subpixel'.*--plugin FILE\.py"):
        tenuto.load(example_run)
    for recipe in (RECIPE, TINY):
        assert main(["train", str(recipe), "--data", str(example_run.parent / "clips"), "--out", str(example_run)]) == 2
        assert "--plugin" in capsys.readouterr().err
    assert sorted(example_run.rglob("*.pt")) == files


def test_a_run_that_uses_no_part_of_a_plugin_opens_without_it(corpus, tmp_path):
    assert tenuto.load(train(corpus, tmp_path / "run", steps=1, plugin=PLUGIN), "cpu").sample_rate == 8000


@pytest.mark.parametrize("voice", [False, True])
def test_a_plugins_loss_is_weighted_and_reaches_the_generator(voice):
    def step(*overrides):
        with plugins.loaded(PLUGIN):
            config = load_recipe(TINY.with_name("tiny_voice.yaml"), overrides) if voice else tiny(*overrides)
        return config.build_step(CPU, VOCABULARY)([speech()] if voice else crops(), 0, 1e-3)

    without, once, thrice = step(), step("loss.level.weight=100"), step("loss.level.weight=300")
    assert "loss/level" not in without
    assert thrice["loss/level"].item() == pytest.approx(3 * once["loss/level"].item())
    assert once["grad_norm/generator"] != without["grad_norm/generator"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import torch\n\ntorch.no_such_thing", r"bad\.py:3: AttributeError"),
        ("x = (", r"bad\.py:1: SyntaxError"),
        ("x = 1", "defines no config class"),
        ("class A:\n    kind = 'a'", r"needs @dataclass\(frozen=True\)"),
        (
            GENERATOR.format(in_constructor="", in_forward="").replace('"mine"', '"vocos"'),
            "generator vocos exists already",
        ),
        (GENERATOR.format(in_constructor="", in_forward="").replace('Literal["mine"]', "str"), "kind: Literal"),
    ],
)
def test_a_faulty_plugin_gets_one_message(tmp_path, source, message):
    (tmp_path / "bad.py").write_text(textwrap.dedent(source), encoding="utf-8")
    with pytest.raises(TenutoError, match=message), plugins.loaded(tmp_path / "bad.py"):
        pass


@pytest.mark.parametrize(
    "code",
    [
        {"in_forward": "x = x / x.abs().max().item()"},
        {"in_forward": "x = x + float(x.detach().numpy().mean())"},
        {"in_forward": "x = x + max(x.detach().flatten().tolist())"},
        {"in_forward": "x = x if x.sum() > 0 else -x"},
        {"in_forward": "x = x - x[x > 0].mean()"},
        {"in_constructor": "self.scale = self.conv.weight.std().item()"},
    ],
)
def test_a_network_that_reads_its_values_gets_a_warning_and_the_dry_run(corpus, tmp_path, capsys, code):
    final = train(corpus, tmp_path / "run", "model.kind=mine", steps=1, plugin=write_generator(tmp_path, **code))
    assert stored(final)["progress"]["step"] == 1
    warning = capsys.readouterr().err
    assert all(words in warning for words in ("memory could not be estimated", "mine.py:", "dry run"))


def test_constants_and_caches_hold_real_values_after_the_estimate(corpus, tmp_path, capsys):
    """Vocoder code often keeps its windows and filters in a global dictionary."""
    plugin = write_generator(
        tmp_path,
        in_constructor="self.rates = [rate.item() for rate in torch.linspace(0, 1, 3)]",
        in_forward="window = CACHE.setdefault(0, 2 * torch.hann_window(4)); assert window.tolist() == [0, 1, 2, 1]",
    )
    train(corpus, tmp_path / "run", "model.kind=mine", steps=1, plugin=plugin)
    assert "could not be estimated" not in capsys.readouterr().err


def test_the_estimate_can_be_turned_off(corpus, tmp_path, capsys):
    plugin = write_generator(tmp_path, in_forward="x.sum().item()")
    options = "model.kind=mine", "train.estimate_memory=false", "train.micro_batch=2"
    assert stored(train(corpus, tmp_path / "run", *options, steps=1, plugin=plugin))["progress"]["plan"]["rows"] == 2
    assert "could not be estimated" not in capsys.readouterr().err


def test_the_ema_has_the_generators_batch_norm_statistics(tmp_path):
    with plugins.loaded(write_generator(tmp_path)):
        gan = tiny("model.kind=mine", "train.ema=0.9").build_step(CPU)
    gan(crops(), 0, 1e-3)
    assert gan.task.generator.norm.running_mean.any()
    assert torch.equal(gan.ema_generator.norm.running_mean, gan.task.generator.norm.running_mean)


def test_weights_that_a_plugin_freezes_stay_frozen(tmp_path):
    plugin = write_generator(tmp_path, in_constructor="self.conv.requires_grad_(False)")
    source = PLUGIN.read_text(encoding="utf-8").replace("        super().__init__(layers,", FREEZE)
    (tmp_path / "frozen.py").write_text(source, encoding="utf-8")
    with plugins.loaded([plugin, tmp_path / "frozen.py"]):
        gan = tiny("model.kind=mine", "discriminators.envelope={}").build_step(CPU)
    weights = [gan.task.generator.conv.weight, *(layer.weight for layer in gan.discriminators.envelope0.layers)]
    before = [weight.clone() for weight in weights]
    gan(crops(), 0, 1e-3)
    assert list(map(torch.equal, before, weights)) == [True, True, False]


@pytest.mark.parametrize("line", ["return x.flatten(1)[:, None]", "x = x[..., 2:]", "return x.flatten(1), x"])
def test_a_wrong_output_is_refused_before_anything_is_written(corpus, tmp_path, line):
    with pytest.raises(TenutoError, match=r"Mine returns .* must return \(batch, frames x audio\.hop\)"):
        train(corpus, tmp_path / "run", "model.kind=mine", plugin=write_generator(tmp_path, in_forward=line))
    assert not (tmp_path / "run").exists()


def test_a_context_that_is_too_small_is_refused(corpus, tmp_path, capsys):
    options = corpus, tmp_path / "run", "model.kind=mine", "train.estimate_memory=false"
    pooled = "x = torch.nn.functional.avg_pool1d(x, 7, 1, 3)"
    with pytest.raises(TenutoError, match="changes its output 3 frames away"):
        train(*options, steps=1, plugin=write_generator(tmp_path, "self.context = 2", pooled))
    train(*options, steps=1, plugin=write_generator(tmp_path, "self.context = 3 ", pooled))
    assert "frames away" not in capsys.readouterr().err
    train(*options, steps=2, plugin=write_generator(tmp_path, in_forward="x = x - x.mean()"))
    assert "32 frames away or more" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("    spare: int = 1\n", "", "differs in the keys spare"), ("hop, 1)", "hop, 1, bias=False)", r"conv\.bias")],
)
def test_a_plugin_that_was_edited_is_named_on_resume(corpus, tmp_path, old, new, message):
    (tmp_path / "beside.py").touch()
    source = write_generator(tmp_path, in_constructor="import beside").read_text(encoding="utf-8")
    source = source.replace('= "mine"\n', '= "mine"\n    spare: int = 1\n')
    options = corpus, tmp_path / "run", "model.kind=mine", "train.estimate_memory=false"
    (tmp_path / "first.py").write_text(source, encoding="utf-8")
    (tmp_path / "second.py").write_text(source.replace(old, new), encoding="utf-8")
    train(*options, steps=1, plugin=tmp_path / "first.py")
    with pytest.raises(TenutoError, match=message):
        train(*options, steps=2, plugin=tmp_path / "second.py")


def test_a_plugin_is_a_voices_decoder(voices, tmp_path):
    plugin = write_generator(tmp_path)
    run = train_voice(voices, tmp_path / "run", "model.decoder.kind=mine", steps=1, plugin=plugin)
    assert tenuto.load(run, "cpu", plugin=plugin).say("Hello.", speaker="anna").any()
    with pytest.raises(TenutoError, match=r"generator 'mine'.*--plugin"):
        tenuto.load(run)
    with pytest.raises(TenutoError, match=r"model\.decoder\.kind must be one of hifigan.*--plugin"):
        train_voice(voices, tmp_path / "other", "model.decoder.kind=mine")


def test_a_run_says_what_made_it_and_notices_a_changed_plugin(corpus, tmp_path, capsys):
    plugin = shutil.copy(PLUGIN, tmp_path / "mine.py")
    final = train(corpus, tmp_path / "run", "loss.level={}", "train.log_every=1", plugin=plugin, steps=1)
    digest = hashlib.sha256(plugin.read_bytes()).hexdigest()[:12]
    versions = {"tenuto": tenuto.__version__, "PyTorch": torch.__version__, "mine.py": digest}
    assert stored(final)["progress"]["versions"] == versions
    assert f"mine.py {digest}" in (tmp_path / "run/config.yaml").read_text(encoding="utf-8")
    assert "  level 0." in capsys.readouterr().out
    plugin.write_text(plugin.read_text(encoding="utf-8").replace(".abs().mean()", ".square().mean()"), encoding="utf-8")
    train(corpus, tmp_path / "run", plugin=plugin, steps=2)
    assert f"the plug-in mine.py has changed since the checkpoint, from {digest}" in capsys.readouterr().err


def test_an_objective_gets_the_real_and_the_generated_logits(corpus, tmp_path):
    plugin, options = (
        ROOT / "examples/relativistic.py",
        ("loss.objective=relativistic", "optimizer.learning_rate=1e-30"),
    )
    with plugins.loaded(plugin):
        gan, real = tiny(*options, "discriminators.msd=null").build_step(CPU), crops()
        fake = gan.task.generator(gan.task.mel(real))
        margins = [each(real).logits - each(fake).logits for each in gan.discriminators.values()]
        metrics = gan(real, 0, 1e-30)
    for name, sign in (("discriminator", -1), ("adversarial", 1)):
        expected = sum((1 + (sign * margin).exp()).log().mean() for margin in margins)
        assert metrics[f"loss/{name}"].item() == pytest.approx(expected.item(), rel=1e-5)
    final = train(corpus, tmp_path / "run", options[0], plugin=plugin, steps=1)
    with pytest.raises(TenutoError, match="the objective 'relativistic' from a plug-in"):
        tenuto.load(final, "cpu")
