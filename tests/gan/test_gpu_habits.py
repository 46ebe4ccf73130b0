"""What makes a GPU fast, counted on a CPU: waits for the device, distinct shapes and graph breaks."""

from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from helpers import (
    CPU,
    GENERATORS,
    SPECTRAL,
    TINY_QUICK,
    TINY_VOICE,
    build_voice,
    crops,
    distance,
    gradients_of,
    speech,
    tiny,
    train,
    train_voice,
    write_voices,
)
from tenuto.gan.state import Phase
from tenuto.memory.estimate import PROBE
from tenuto.models.vits import alignment, model
from tenuto.speedups.cuda_graphs import Graphs
from tenuto.speedups.gan import FastGAN

FOUR = ["hifigan", "vocos with prior", "bigvgan", "apnet centered"]
LEAN = ["optimizer.clip_norm=5", "train.ema=0.9", "train.micro_batch=1", "train.checkpointing=true"]


class Operators(TorchDispatchMode):
    """Those for which a GPU's host would have to wait, and the shapes that reach convolutions and FFTs."""

    def __init__(self):
        super().__init__()
        self.waits, self.shapes = [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            self.waits.append(func)
        if "convolution" in func.name() or "fft" in func.name():
            self.shapes.add((func, args[0].shape))
        return func(*args, **(kwargs or {}))


class Transfers(TorchFunctionMode):
    """Reads that cost nothing on a CPU and so reach no operator."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("tolist", "numpy", "cpu"):
            self.waits.append(func)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", [*FOUR, "rndvoc centered", "vits", "vits_quick"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_step_never_waits_for_the_device(monkeypatch, kind, precision):
    monkeypatch.setattr(model, "search", alignment.best_paths)  # so that its own operators are seen
    options = [f"train.precision={precision}", *LEAN]
    if recipe := {"vits": TINY_VOICE, "vits_quick": TINY_QUICK}.get(kind):
        gan, batch = build_voice(*options, recipe=recipe), [speech((20, 17), (5, 9))]
    else:
        gan, batch = tiny(*GENERATORS[kind], *SPECTRAL, *options).build_step(CPU), crops(2)
    with Operators() as seen, Transfers(seen.waits):
        metrics = gan(batch, 0, 1e-3)
        assert seen.waits == []
        metrics["skipped"].item(), metrics["skipped"].tolist()
    assert len(seen.waits) == 2


def test_an_fp16_step_is_taken_eagerly_after_a_capture_that_failed_between_the_updates(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: None)
    gan = tiny("train.precision=fp16").build_step(CPU)

    def fail_midway(*_):
        gan.scaler.scale(torch.ones(()))
        gan.scaler.unscale_(gan.discriminator_optimizer.adamw)
        raise RuntimeError("the capture failed")

    gan.graphs = Graphs(gan)
    gan.graphs._checked_step = fail_midway
    assert "grad_norm/discriminator" in gan(crops(2), 0, 1e-3)
    assert "goes on without CUDA graphs" in capsys.readouterr().err


@pytest.mark.parametrize("voice", [False, True])
def test_no_new_shape_arrives_after_the_first_epoch(tmp_path, monkeypatch, voice):
    seen, counts, call = Operators(), [], FastGAN.__call__

    def watched(*arguments):
        if arguments[0].plan.rows == PROBE.rows:  # the memory estimate's step, on fake tensors
            return call(*arguments)
        with seen:
            metrics = call(*arguments)
        counts.append(len(seen.shapes))
        return metrics

    monkeypatch.setattr(FastGAN, "__call__", watched)
    clips = write_voices(tmp_path / "clips", clips=12, seconds=(0.3, 2))
    (train_voice if voice else train)(clips, tmp_path / "run", "train.validate_every=99", steps=8)
    assert counts[2 if voice else 0] == counts[-1] > 0


@pytest.mark.parametrize("kind", ["hifigan", "vits"])
def test_compiled_networks_have_no_graph_break_and_are_not_compiled_again(monkeypatch, kind):
    graphs = []
    backend = lambda graph, _: graphs.append(graph) or graph.forward  # noqa: E731
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    torch.compiler.reset(), counters.clear()
    few = "discriminators.mpd.periods=[2]", "discriminators.msd=null", "train.micro_batch=2"
    gan, eager = (
        build_voice(*few, option) if kind == "vits" else tiny(*few, option).build_step(CPU)
        for option in ("train.compile=true", "train.compile=false")
    )
    batch = [speech()] if kind == "vits" else crops()
    for pair in zip(gradients_of(gan, batch), gradients_of(eager, batch), strict=True):
        assert distance(*pair) < 1e-4
    first = len(graphs)
    gan(batch, 1, 1e-3)
    assert (len(graphs), dict(counters["graph_break"])) == (first, {})
    assert first >= 4


def test_a_generator_with_losses_of_its_own_is_compiled_too(monkeypatch):
    graphs = []
    backend = lambda graph, _: graphs.append(graph) or graph.forward  # noqa: E731
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    torch.compiler.reset()
    gan = tiny(*GENERATORS["apnet centered"], "train.compile=true").build_step(CPU)
    gan.phase = Phase(False, False)
    gan(crops(), 0, 1e-3)
    assert any("atan2" in graph.code for graph in graphs)
