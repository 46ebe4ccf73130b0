"""A vocoder as a torch.nn.Module."""

import re

import numpy as np
import pytest
import torch

import tenuto
from helpers import GENERATORS, ROOT, crops, tiny
from tenuto.inference.vocoder import Vocoder


@pytest.mark.parametrize("name", GENERATORS)
def test_a_batch_equals_its_clips_and_has_a_gradient(name):
    config, waves = tiny(*GENERATORS[name]), crops(2, 1001).requires_grad_()
    torch.manual_seed(0)
    generator = config.model.build(config.audio).requires_grad_(False)
    generator.postprocess = True
    vocoder = Vocoder(generator, config.audio)
    module = vocoder.module()
    mels = module.mel(waves)
    outputs = module(mels)
    for wave, mel, output in zip(waves, mels.detach(), outputs.detach(), strict=True):
        np.testing.assert_allclose(mel, vocoder.mel(wave), atol=1e-5)
        np.testing.assert_allclose(output, vocoder.vocode(mel), atol=1e-4 * output.abs().max().item())
    for gradient in torch.autograd.grad(outputs[0].square().sum(), [mels, waves]):
        assert gradient.isfinite().all()
        assert [row.any() for row in gradient] == [True, False]


def test_it_moves_and_trains_without_changing_the_vocoder(model):
    vocoder, wave = tenuto.load(model, "cpu"), crops(1)
    before, module = vocoder.vocode(wave[0]), vocoder.module()
    assert not module.training
    assert not any(weight.requires_grad for weight in module.parameters())
    module.requires_grad_()(module.mel(wave)).sum().backward()
    torch.optim.SGD(module.parameters(), 0.01).step()
    assert np.abs(module(module.mel(wave))[0].detach().numpy() - before).max() > 1e-3
    module.to("meta")
    attributes = [each for part in module.modules() for each in vars(part).values() if torch.is_tensor(each)]
    assert all(tensor.is_meta for tensor in [*module.parameters(), *module.buffers(), *attributes])
    np.testing.assert_array_equal(vocoder.vocode(wave[0]), before)


def test_wrong_shapes_are_refused(model):
    module = tenuto.load(model, "cpu").module()
    for wave in (torch.zeros(900), torch.zeros(1, 0), torch.zeros(1, 900, dtype=torch.int16)):
        with pytest.raises(tenuto.TenutoError, match=r"\(batch, samples\)"):
            module.mel(wave)
    for mel in (torch.zeros(16, 16), torch.zeros(1, 9, 16), torch.zeros(1, 16, 0)):
        with pytest.raises(tenuto.TenutoError, match=r"\(batch, 16, frames\)"):
            module(mel)


def test_the_manuals_example(model):
    manual, names = (ROOT / "docs/python.md").read_text(encoding="utf-8"), {}
    (example,) = [code for code in re.findall(r"```python\n(.*?)```", manual, re.S) if ".module()" in code]
    exec(example.replace('"runs/y"', repr(str(model))), names)
    assert names["fake"].shape == names["real"].shape
    assert names["mel"].grad.any()
