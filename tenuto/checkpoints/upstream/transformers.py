"""Importing the VitsModel and SpeechT5HifiGan of Hugging Face's transformers. Export uses the same tables."""

import math

from tenuto.checkpoints.format import FORMAT, parse_export
from tenuto.checkpoints.pretrained import Pretrained, State
from tenuto.checkpoints.upstream import names, symbols
from tenuto.checkpoints.upstream.discriminators import ImportedDiscriminators
from tenuto.checkpoints.upstream.source import ModelSource, Settings, read_settings
from tenuto.checkpoints.upstream.vocoders import UPSAMPLER, build_config, pick
from tenuto.checkpoints.upstream.voices import build_voice
from tenuto.runtime.messages import TenutoError

FIXED = {  # settings of transformers that tenuto has as constants
    "window_size": 4,
    "hidden_act": "relu",
    "layer_norm_eps": 1e-5,
    "leaky_relu_slope": 0.1,
    "depth_separable_channels": 2,
    "depth_separable_num_layers": 3,
    "duration_predictor_flow_bins": 10,
    "duration_predictor_tail_bound": 5.0,
    "duration_predictor_kernel_size": 3,
    "duration_predictor_num_flows": 4,
    "wavenet_kernel_size": 5,
    "wavenet_dilation_rate": 1,
}
SYNTHESIS = {"noise": "noise_scale", "duration_noise": "noise_scale_duration", "speed": "speaking_rate"}


def vits(source: ModelSource, content: Settings, state: State) -> Pretrained:
    settings = source.settings("config.json")
    source.require(settings, FIXED)
    state, decoder = names.rename(state, names.TRANSFORMERS), pick(settings, UPSAMPLER)
    if FORMAT in settings:  # tenuto exported it, with a tokenizer of another class
        config, vocabulary = parse_export(source.path, settings[FORMAT])
        table = names.vits(len(decoder["block_kernels"]), "dp.pre.weight" in state)
        return Pretrained(source.name, "transformers VITS", config, names.rename(state, table), vocabulary)
    table_file, tokenizer_file = source.beside("vocab.json"), source.beside("tokenizer_config.json")
    if not table_file or not tokenizer_file:
        raise TenutoError(f"{source.name} needs its tokenizer. Put vocab.json and tokenizer_config.json beside it.")
    front_end = symbols.from_transformers(source, read_settings(table_file), read_settings(tokenizer_file))
    hop, n_fft = math.prod(decoder["strides"]), 2 * settings["spectrogram_bins"] - 2
    audio = {"sample_rate": settings["sampling_rate"], "n_fft": n_fft, "window": n_fft, "hop": hop, "fmax": None}
    model, delivery = {"decoder": decoder}, pick(settings, SYNTHESIS)
    discriminators = ImportedDiscriminators()
    return build_voice(source, "transformers VITS", state, audio, model, front_end, discriminators, {}, None, delivery)


def speecht5_hifigan(source: ModelSource, content: Settings, state: State) -> Pretrained:
    """The config does not describe the mel, so it is that of SpeechT5's feature extractor: centred, and in log10."""
    settings = source.settings("config.json")
    source.require(settings, FIXED)
    model = {"kind": "hifigan", "normalize_mel": settings["normalize_before"], **pick(settings, UPSAMPLER)}
    hop, sample_rate = math.prod(model["strides"]), settings["sampling_rate"]
    audio = {"sample_rate": sample_rate, "n_fft": 4 * hop, "window": 4 * hop, "hop": hop, "framing": "centered"}
    audio |= {"bands": settings["model_in_dim"], "fmin": 80, "fmax": min(7600, sample_rate / 2)}
    audio |= {"power_epsilon": 0, "mel_floor": 1e-10, "mel_gain": 1 / math.log(10)}
    state = names.rename(state, names.SPEECHT5 + names.upsampler(len(model["block_kernels"])))
    used = {name: tensor for name, tensor in state.items() if model["normalize_mel"] or not name.startswith("mel_")}
    return Pretrained(source.name, "SpeechT5 HiFi-GAN", build_config(audio, model, discriminators={}), used)
