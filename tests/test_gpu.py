"""What only a CUDA card can show. `make gpu` runs these."""

import numpy as np
import pytest
import torch

import tenuto
from helpers import (
    GENERATORS,
    ROOT,
    SPECTRAL,
    TINY,
    TINY_VOICE,
    TORCHRUN,
    VOCABULARY,
    crops,
    python,
    speech,
    tiny,
    train,
    train_voice,
)
from tenuto.config.recipes import load_recipe
from tenuto.export.write import export
from tenuto.runtime.devices import send
from tenuto.training.logs import read_metrics

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")


@pytest.mark.parametrize("generator", ["hifigan", "vocos with prior", "bigvgan", "apnet centered"])
@pytest.mark.parametrize("precision", ["auto", "fp32", "fp16"])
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


@pytest.mark.parametrize("precision", ["auto", "fp32", "fp16"])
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


@pytest.mark.parametrize("option", ["train.compile=true", "train.precision=tf32"])
def test_the_faster_options_train(corpus, voices, tmp_path, option):
    for run in (
        train(corpus, tmp_path / "a", option, device="cuda"),
        train_voice(voices, tmp_path / "b", option, device="cuda"),
    ):
        assert not any(line.get("skipped") for line in read_metrics(run.parent.parent))


def test_the_budget_bounds_reserved_memory(corpus, tmp_path):
    torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
    tenuto.train("hifigan_v1", corpus, tmp_path / "run", steps=3, batch_size=32, memory="2GB", device="cuda")
    assert 2**30 < max(line["memory/device_reserved_mib"] for line in read_metrics(tmp_path / "run")) * 2**20 <= 2**31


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
