"""What goes wrong around GPUs, as far as a machine without one can show it."""

import os
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch

from helpers import CPU, crops, distance, gradients_of, python, tiny
from tenuto.data.batches.buckets import CUDA_GROUP_COST, GROUP_COST, Buckets
from tenuto.data.batches.shape import Shape
from tenuto.dsp import AudioSpec, InverseSTFT
from tenuto.gan.plan import Plan
from tenuto.memory.planner import Planner
from tenuto.runtime import devices, distributed
from tenuto.runtime.messages import RunError, TenutoError


@pytest.mark.skipif(os.name != "posix", reason="the stand-in for nvidia-smi is a shell script")
@pytest.mark.parametrize(("version", "cure"), [(None, "install a CUDA build"), ("13.0", "update the driver")])
def test_a_gpu_that_pytorch_cannot_use_is_refused(tmp_path, monkeypatch, version, cure):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA GeForce RTX 3090'\n", encoding="utf-8")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", version)
    for name in (None, "cuda"):
        with pytest.raises(TenutoError, match=f"{cure}.*--device cpu"):
            devices.pick_device(name)
    assert devices.pick_device("cpu") == CPU
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.pick_device().type != "cuda"


@pytest.mark.parametrize(
    ("capability", "built", "cure"),
    [
        ((7, 0), "sm_75 sm_80 sm_120 compute_120", "sm_70. Install the CUDA 12.6 build"),
        ((12, 0), "sm_50 sm_70 sm_90", "sm_120. Install the newest"),
        ((8, 9), "sm_75 sm_80 sm_86 sm_90a", None),
        ((12, 0), "sm_90 compute_90", None),
        ((9, 4), "gfx90a gfx942", None),
    ],
)
def test_a_gpu_that_the_build_has_no_kernels_for_is_refused(monkeypatch, capability, built, cure):
    answers = {"is_available": True, "device_count": 1, "get_device_name": "a card", "get_arch_list": built.split()}
    for name, answer in (answers | {"get_device_capability": capability}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    if cure:
        with pytest.raises(TenutoError, match=cure):
            devices.pick_device()
    else:
        assert devices.pick_device().type == "cuda"


def test_the_inverse_stft_gives_the_fft_no_imaginary_part_at_0_hz_or_nyquist(monkeypatch):
    given, irfft = [], torch.fft.irfft
    monkeypatch.setattr(
        torch.fft, "irfft", lambda spectrum, *rest, dim: given.append(spectrum) or irfft(spectrum, *rest, dim)
    )
    InverseSTFT(AudioSpec())(torch.ones(1, 513, 4), torch.ones(1, 513, 4))
    assert (given[0].imag[0, :, 0] == 0).nonzero().flatten().tolist() == [0, 512]


def test_cudnns_words_for_a_lack_of_memory():
    assert devices.is_out_of_memory(RuntimeError("FIND was unable to find an engine to execute this computation"))
    assert not devices.is_out_of_memory(RuntimeError("cuDNN error: CUDNN_STATUS_BAD_PARAM"))


def test_compiling_without_triton_is_refused(monkeypatch):
    monkeypatch.setattr(devices, "find_spec", lambda _: None)
    with pytest.raises(TenutoError, match="needs Triton"):
        devices.check_compiler(torch.device("cuda"))


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="this PyTorch has only the old TF32 settings")
@pytest.mark.parametrize(
    ("setting", "value"), [("cuda.matmul.fp32_precision", "'tf32'"), ("cuda.matmul.allow_tf32", "True")]
)
def test_a_caller_may_use_the_old_or_the_new_tf32_settings(setting, value):
    code = f"""
import torch
from tenuto.runtime.devices import training_settings
torch.backends.{setting} = {value}
with training_settings("bf16", torch.device("cuda"), compiled=False):
    print(torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision)
print(torch.backends.{setting} == {value}, torch.backends.cudnn.benchmark)
"""
    assert python("-c", code).split() == ["ieee", "ieee", "True", "False"]


@pytest.mark.skipif(torch.__version__ < "2.9", reason="older versions have no such setting")
def test_a_compiled_backward_pass_keeps_its_fp32_layers():
    weight, x = torch.randn(64, 64, requires_grad=True), torch.randn(8, 64)

    def network(x):
        with torch.autocast("cpu", enabled=False):
            return (x @ weight).sum()

    with devices.training_settings("bf16", CPU, compiled=True), torch.autocast("cpu"):
        loss = torch.compile(network, backend="aot_eager")(x)
    assert distance(torch.autograd.grad(loss, weight)[0], x.T @ torch.ones(8, 64)) < 1e-6


def test_a_discriminators_first_layer_reads_fp32():
    gan, seen = tiny("train.precision=bf16").build_step(CPU), set()
    for discriminator in gan.discriminators.values():
        discriminator.layers[0].register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    gan(crops(), 0, 1e-3)
    assert seen == {torch.float32}


@pytest.mark.parametrize(
    ("text", "cause"), [("Connection closed by peer", "Another rank has stopped"), ("NCCL error 5", "could not")]
)
def test_a_failed_collective_keeps_pytorchs_text(monkeypatch, text, cause):
    def fail(_):
        raise RuntimeError(text)

    monkeypatch.setattr(torch.distributed, "all_reduce", fail)
    with pytest.raises(RunError, match=f"{cause}.*{text}"):
        distributed.Ranks(0, 2).all_reduce([torch.ones(2)])


@pytest.mark.parametrize("plan", [Plan(), Plan(3)], ids=str)
def test_one_backward_pass_for_all_discriminators_gives_the_same_gradients(plan):
    separate, joint = tiny().build_step(CPU), tiny().build_step(CPU)
    separate.plan, joint.plan = plan, replace(plan, joint_backward=True)
    assert max(map(distance, gradients_of(joint, crops()), gradients_of(separate, crops()))) < 1e-5


def test_on_cuda_the_planner_prefers_few_launches():
    config, shapes = tiny("data.segment=65536", "train.batch_size=32"), [Shape(32, 0, 0)]
    cpu, cuda = (Planner(config, None, shapes, False, cuda=is_cuda) for is_cuda in (False, True))
    assert (cpu.choose(2**40), cuda.choose(2**40)) == (Plan(), Plan(joint_backward=True))
    more_micro_batches, checkpointing = Plan(11), Plan(16, None, True)
    assert cpu._cost(more_micro_batches) < cpu._cost(checkpointing)
    assert cuda._cost(more_micro_batches) > cuda._cost(checkpointing)


def test_on_cuda_a_voices_batch_is_one_group_unless_a_clip_is_far_longer():
    def most_groups(frames, cost):
        buckets = Buckets(frames, frames // 3, np.ones(len(frames)), 64, cost)
        return max(map(len, islice(buckets.batches(0, 0, 0), 20)))

    frames = np.linspace(130, 560, 190).astype(int)
    assert most_groups(frames, GROUP_COST) > most_groups(frames, CUDA_GROUP_COST) == 1
    assert most_groups(np.append(frames, 7000), CUDA_GROUP_COST) > 1
