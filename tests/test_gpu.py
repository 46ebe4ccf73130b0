"""What only a CUDA card can show. `make gpu` runs these."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch

import tenuto
from helpers import (
    GENERATORS,
    LOG_STFT,
    ROOT,
    SPECTRAL,
    TINY,
    TINY_QUICK,
    TINY_VOICE,
    TORCHRUN,
    VOCABULARY,
    crops,
    distance,
    gradients_of,
    python,
    speech,
    stored,
    tiny,
    train,
    train_voice,
)
from tenuto.config.recipes import load_recipe
from tenuto.export.write import export
from tenuto.gan.plan import Plan
from tenuto.losses import feature_matching_loss
from tenuto.models.vits.alignment import best_paths
from tenuto.runtime.devices import send, tf32
from tenuto.training.logs import read_metrics

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
CUDA = torch.device("cuda:0")
IS_MOCK = "MOCK_CUDA_DATA" in os.environ  # a stand-in for the CUDA runtime, which computes on the CPU


def slow_on_the_mock(*values):
    skip = pytest.mark.skipif(IS_MOCK, reason="each whole run takes over a minute on the mock")
    return [pytest.param(value, marks=skip) for value in values]


@pytest.mark.parametrize("generator", ["hifigan", "vocos with prior", *slow_on_the_mock("bigvgan", "apnet centered")])
@pytest.mark.parametrize("precision", ["auto", *slow_on_the_mock("fp32", "fp16")])
def test_a_run_learns_resumes_and_vocodes(corpus, tmp_path, generator, precision):
    run = tmp_path / "run"
    for steps in (20, 60):
        train(
            corpus, run, *GENERATORS[generator], *SPECTRAL, f"train.precision={precision}", steps=steps, device="cuda"
        )
    errors = [line["val/mel"] for line in read_metrics(run) if "val/mel" in line]
    assert errors[-1] < 0.8 * errors[0]
    wave = crops(1, 6000)[0]
    np.testing.assert_allclose(tenuto.load(run, "cuda").vocode(wave), tenuto.load(run, "cpu").vocode(wave), atol=1e-2)


def test_a_voice_with_a_mel_latent_trains_and_speaks(voices, tmp_path):
    tenuto.train(TINY_QUICK, voices, tmp_path / "run", device="cuda")
    assert not any(line.get("skipped") for line in read_metrics(tmp_path / "run"))
    on_gpu, on_cpu = (tenuto.load(tmp_path / "run", device).say("Hello.", speaker="ben") for device in ("cuda", "cpu"))
    assert on_gpu.std() == pytest.approx(on_cpu.std(), rel=0.1)


def test_a_module_moves_to_the_gpu(model):
    module, waves = tenuto.load(model, "cpu").module(), crops(2)
    expected = module(module.mel(waves))
    mel = module.to(CUDA).mel(waves.to(CUDA)).requires_grad_()
    output = module(mel)
    torch.testing.assert_close(output.cpu(), expected, rtol=0, atol=1e-2)
    assert torch.autograd.grad(output.sum(), mel)[0].any()


@pytest.mark.parametrize("precision", ["auto", *slow_on_the_mock("fp32", "fp16")])
def test_a_voice_learns_resumes_and_speaks(voices, tmp_path, precision):
    run = tmp_path / "run"
    for steps in (20, 60):
        train_voice(voices, run, f"train.precision={precision}", steps=steps, device="cuda")
    errors = [line["val/mel"] for line in read_metrics(run) if "val/mel" in line]
    assert errors[-1] < 0.9 * errors[0]
    on_card, on_host = (tenuto.load(run, device).say("Hello there.", speaker="ben") for device in ("cuda", "cpu"))
    np.testing.assert_allclose(on_card, on_host, atol=1e-2)


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_the_step_never_synchronises(precision):
    device = torch.device("cuda:0")
    gan = tiny(f"train.precision={precision}", "optimizer.clip_norm=5", "train.ema=0.9").build_step(device)
    gan(send(crops(), device), 0, 1e-3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        metrics = gan(send(crops(), device), 1, 1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert metrics["loss/mel"].isfinite()


def test_a_voices_step_never_synchronises():
    device = torch.device("cuda:0")
    gan, batch = load_recipe(TINY_VOICE).build_step(device, VOCABULARY), send([speech()], device)
    gan(batch, 0, 1e-3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        metrics = gan(batch, 1, 1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert metrics["loss/kl"].isfinite()


@pytest.mark.parametrize(
    "option",
    [
        pytest.param("train.compile=true", marks=pytest.mark.skipif(IS_MOCK, reason="the mock has no Triton")),
        "train.precision=tf32",
    ],
)
def test_the_faster_options_train(corpus, voices, tmp_path, option):
    for run in (
        train(corpus, tmp_path / "a", option, device="cuda"),
        train_voice(voices, tmp_path / "b", option, device="cuda"),
    ):
        assert not any(line.get("skipped") for line in read_metrics(run.parent.parent))


@pytest.mark.skipif(IS_MOCK, reason="the mock would take minutes for a full-size model")
def test_the_budget_bounds_reserved_memory(corpus, tmp_path):
    torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
    tenuto.train("hifigan_v1", corpus, tmp_path / "run", steps=3, batch_size=32, memory="2GB", device="cuda")
    assert 2**30 < max(line["memory/device_reserved_mib"] for line in read_metrics(tmp_path / "run")) * 2**20 <= 2**31


@pytest.mark.skipif(IS_MOCK, reason="the mock has no NCCL")
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA cards")
def test_two_cards(corpus, tmp_path):
    assert "Finished at step 6" in python(
        *TORCHRUN, ROOT / "train.py", TINY, "--data", corpus, "--out", tmp_path / "run"
    )


def test_an_exported_voice_is_rebuilt_and_fine_tuned(voice_run, voices, tmp_path):
    pytest.importorskip("onnx", reason="needs the onnx extra")
    export(str(voice_run), tmp_path / "v.onnx")
    options = ("train.rebuild_steps=5", "train.discriminator_warmup_steps=2", "train.precision=fp16")
    final = train_voice(voices, tmp_path / "run", *options, base=tmp_path / "v.fa.onnx", device="cuda")
    assert tenuto.load(final, "cuda").say("Hello there.", speaker="ben").any()


def test_vits_finetune_goes_through_all_its_stages(voice_run, voices, tmp_path):
    names = [stage.name for stage in load_recipe("vits_finetune_long").schedule]
    small = ["data.segment=1024", "discriminators.mpd={periods: [2], width: 0.02}", "discriminators.log_stft.width=0.1"]
    options = [*(f"stages.{name}.steps=1" for name in names), *small, "model.posterior_layers=1", "train.mos=false"]
    final = tenuto.train(
        "vits_finetune_long", voices, tmp_path / "run", base=voice_run, batch_size=2, overrides=options, device="cuda"
    )
    lines = [line for line in read_metrics(tmp_path / "run") if "skipped" in line]
    assert (lines[-1]["step"], names[-1]) == (len(names), "everything")
    assert not any(line["skipped"] for line in lines)
    assert tenuto.load(final, "cuda").say("Hello there.", speaker="ben").any()


def options_of(kind, *more):
    return [*GENERATORS.get(kind, []), "optimizer.clip_norm=5", "train.ema=0.9", *more]


def build(kind, *options):
    recipe = TINY_VOICE if kind == "vits" else TINY
    gan = load_recipe(recipe, options_of(kind, *options)).build_step(CUDA, VOCABULARY)
    return gan, send([speech()] if kind == "vits" else crops(), CUDA)


def assert_same_training(first, second):
    """A GPU's sums are not deterministic, so two runs agree only closely."""
    for name in ("generator", "average", "discriminators"):
        ours, theirs = (torch.cat([each.flatten() for each in state[name].values()]) for state in (first, second))
        assert distance(ours, theirs) < 2e-3


@pytest.mark.parametrize("kind", ["hifigan", "apnet centered", "vits"])
@pytest.mark.parametrize("plan", [Plan(joint_backward=True), Plan(3, None, True)], ids=str)
def test_one_backward_pass_for_all_discriminators_gives_the_same_gradients(kind, plan):
    gan, batch = build(kind, "train.precision=fp16")
    plain, _ = build(kind, "train.precision=fp16")
    gan.plan, plain.plan = plan, replace(plan, joint_backward=False)
    for each in (gan, plain):
        each.scaler.load_state_dict(each.scaler.state_dict() | {"scale": 4.0})
    for pair in zip(gradients_of(gan, batch), gradients_of(plain, batch), strict=True):
        assert distance(*pair) < 2e-3


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        ("hifigan", "train.precision=fp32"),
        ("vocos", "train.precision=fp16"),
        ("bigvgan", "train.checkpointing=true"),
        ("source filter centered", "optimizer.muon=true"),
        ("source filter", LOG_STFT),
        ("vits", "train.precision=fp32"),
        ("vits", "train.micro_batch=3"),
    ],
)
def test_graphs_follow_eager_steps_on_new_batches_and_learning_rates(capsys, kind, option):
    (eager, batch), (graphed, _) = build(kind, option), build(kind, option, "train.cuda_graphs=true")
    other = send([speech((40, 33), (9, 12))] if kind == "vits" else crops().flip(1), CUDA)
    steps = list(enumerate(zip([batch, other, batch, other], [1e-3, 0, 3e-3, 1e-4], strict=True)))
    expected, metrics = ([gan(each, step, lr) for step, (each, lr) in steps] for gan in (eager, graphed))
    assert graphed.graphs, capsys.readouterr().err
    torch.testing.assert_close(metrics, expected, rtol=0.02, atol=0.02, equal_nan=True)
    assert_same_training(graphed.state_dict(), eager.state_dict())


def test_a_run_with_graphs_equals_the_eager_run_across_a_resume_and_changes_of_phase(model, corpus, tmp_path, capsys):
    options = ["train.ema=0.9", "train.reconstruction_steps=2", "train.discriminator_warmup_steps=3", SPECTRAL[0]]
    eager = train(corpus, tmp_path / "eager", *options, base=model, steps=10, device="cuda")
    for steps in (6, 10):
        graphed = train(
            corpus, tmp_path / "run", *options, "train.cuda_graphs=true", base=model, steps=steps, device="cuda"
        )
    assert "without CUDA graphs" not in capsys.readouterr().err
    assert_same_training(stored(graphed)["state"], stored(eager)["state"])


@pytest.mark.parametrize("fault", ["a value from the host", "a read on the host"])
def test_a_step_that_cannot_be_replayed_goes_on_eagerly(capsys, fault):
    (eager, batch), (graphed, _) = build("hifigan"), build("hifigan", "train.cuda_graphs=true")

    def hook(_, __, wave):
        if fault == "a read on the host":
            return wave + 0 * wave.sum().item()
        return wave * (5.0 if torch.cuda.is_current_stream_capturing() else 1.0)

    graphed.task.generator.register_forward_hook(hook)
    for step in range(2):
        eager(batch, step, 1e-3), graphed(batch, step, 1e-3)
    assert capsys.readouterr().err.count("goes on without CUDA graphs") == 1
    assert_same_training(graphed.state_dict(), eager.state_dict())


def test_the_gpus_alignment_search_finds_the_cpus_paths():
    scores, frames, tokens = torch.randn(3, 200, 60), torch.tensor([200, 60, 123]), torch.tensor([60, 60, 7])
    assert torch.equal(best_paths(*send([scores, frames, tokens], CUDA)).cpu(), best_paths(scores, frames, tokens))


def test_synthesis_is_in_full_fp32_and_leaves_the_callers_settings(model):
    vocoder, seen, conv = tenuto.load(model, "cuda"), set(), getattr(torch.backends.cudnn, "conv", None)
    allows_tf32 = (lambda: conv.fp32_precision == "tf32") if conv else (lambda: torch.backends.cudnn.allow_tf32)
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: seen.add(allows_tf32())), tf32(True):
        vocoder.vocode(crops(1, 2000)[0])
        assert (seen, allows_tf32()) == ({False}, True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_feature_matching_loss_and_its_gradient_are_the_cpus(dtype):
    maps, results = [torch.randn(shape).to(dtype) for shape in [(2, 3, 50), (2, 7, 9)] * 2], []
    for device in ("cpu", "cuda"):
        real, fake = send(maps[:2], torch.device(device)), [each.to(device).requires_grad_() for each in maps[2:]]
        loss = feature_matching_loss(real, fake)
        results.append([loss, *torch.autograd.grad(3 * loss, fake)])
    torch.testing.assert_close(*results, check_device=False)
