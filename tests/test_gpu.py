"""What only a CUDA card can show. `make gpu` runs these."""

import numpy as np
import pytest
import torch

import tenuto
from helpers import GENERATORS, SPECTRAL, crops, tiny, train, train_voice
from tenuto.devices import send
from tenuto.export import export
from tenuto.logs import read_metrics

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
        figures = gan(send(crops(), device), 1, 1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert figures["loss/mel"].isfinite()


def test_an_exported_voice_is_rebuilt_and_fine_tuned(voice_run, voices, tmp_path):
    pytest.importorskip("onnx", reason="needs the onnx extra")
    export(str(voice_run), tmp_path / "v.onnx")
    options = ("train.rebuild_steps=5", "train.critic_warmup_steps=2", "train.precision=fp16")
    final = train_voice(voices, tmp_path / "run", *options, base=tmp_path / "v.fa.onnx", device="cuda")
    assert tenuto.load(final, "cuda").say("Hello there.", speaker="ben").any()
