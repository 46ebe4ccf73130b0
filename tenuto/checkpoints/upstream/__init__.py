"""Importing other trainers' checkpoints. The tensor names identify the format, and the config gives the sizes."""

from typing import Any

from pydantic import ValidationError
from torch import Tensor

from tenuto.checkpoints.pretrained import Pretrained
from tenuto.checkpoints.upstream import piper_onnx, vocoders, voices
from tenuto.checkpoints.upstream.source import ModelSource, under
from tenuto.runtime.messages import TenutoError

GENERATOR_KEYS = ("generator", "generator_state_dict", "state_dict", "model")  # where a file keeps its generator
READERS = {  # chosen by the prefix of a tensor name
    "backbone.": vocoders.vocos,
    "model_g.enc_p.": voices.piper,
    "enc_p.": voices.vits,
    "text_encoder.": voices.coqui,
    "model_g.conv_pre.": vocoders.hifigan_family,
    "conv_pre.": vocoders.hifigan_family,
    "ASP_": vocoders.hifigan_family,
}


def recognise(source: ModelSource, content: Any) -> Pretrained:
    """Import a model. `content` is what its file holds: a dictionary or an ONNX model."""
    try:
        if not isinstance(content, dict):
            return piper_onnx.recover(source, content)
        generator = next((content[key] for key in GENERATOR_KEYS if isinstance(content.get(key), dict)), content)
        state = under("", {name: value for name, value in generator.items() if isinstance(value, Tensor)})
        for prefix, reader in READERS.items():
            if any(name.startswith(prefix) for name in state):
                return reader(source, content, state)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": Value error, ")
        raise TenutoError(f"{source.name} has settings that tenuto does not support ({reason}).") from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise TenutoError(
            f"{source.name} cannot be read with {source.config or 'its settings'}: {reason}. Give the config that it "
            "was trained with by --config."
        ) from None
    raise TenutoError(
        f"{source.name} holds no generator that tenuto knows: HiFi-GAN, BigVGAN, APNet, Vocos or VITS. If these are "
        "the discriminators, give the generator's file, and they will be found beside it."
    )
