"""Importing the vocoders of HiFi-GAN, BigVGAN, APNet, Amphion, Coqui and Vocos."""

import math
import re
from pathlib import Path

from tenuto.checkpoints.pretrained import Pretrained, State
from tenuto.checkpoints.upstream import names
from tenuto.checkpoints.upstream.discriminators import ImportedDiscriminators
from tenuto.checkpoints.upstream.source import ModelSource, Settings, read_settings, under
from tenuto.config.recipes import merge
from tenuto.config.schema import Config
from tenuto.runtime.messages import TenutoError, warn

# tenuto's audio keys, followed by each trainer's names for them in the same order.
AUDIO = ("sample_rate", "n_fft", "window", "hop", "bands", "fmin", "fmax")
HIFIGAN_AUDIO = ("sampling_rate", "n_fft", "win_size", "hop_size", "num_mels", "fmin", "fmax")
AMPHION_AUDIO = ("sample_rate", "n_fft", "win_size", "hop_size", "n_mel", "fmin", "fmax")
COQUI_AUDIO = ("sample_rate", "fft_size", "win_length", "hop_length", "num_mels", "mel_fmin", "mel_fmax")
UPSAMPLER = {
    "channels": "upsample_initial_channel",
    "strides": "upsample_rates",
    "upsample_kernels": "upsample_kernel_sizes",
    "block_kernels": "resblock_kernel_sizes",
    "block_dilations": "resblock_dilation_sizes",
}
APNET = {
    "channels": "ASP_channel",
    "block_kernels": "ASP_resblock_kernel_sizes",
    "block_dilations": "ASP_resblock_dilation_sizes",
}
VOCOS = {"channels": "dim", "hidden_channels": "intermediate_dim", "blocks": "num_layers"}
TITLES = {"hifigan": "HiFi-GAN", "bigvgan": "BigVGAN", "apnet": "APNet"}


def audio_from(settings: Settings, keys: tuple[str, ...]) -> Settings:
    audio = {ours: settings[theirs] for ours, theirs in zip(AUDIO, keys, strict=True)}
    return audio | {"fmax": audio["fmax"] or None}


def upsampler_from(settings: Settings, block_type: int | str) -> Settings:
    """HiFi-GAN's sizes. Its code uses three dilations in a type 1 block and two in a type 2, and ignores any more."""
    sizes = pick(settings, UPSAMPLER)
    used = 3 if int(block_type) == 1 else 2
    dilations = [each[:used] for each in sizes["block_dilations"]]
    return sizes | {"block_dilations": dilations, "block_type": int(block_type)}


def build_config(audio: Settings, model: Settings, discriminators: Settings, **sections: Settings) -> Config:
    data = {"segment": audio["hop"] * math.ceil(8192 / audio["hop"])}  # a placeholder; the recipe sets the real one
    return Config.from_dict(dict(sections, audio=audio, model=model, discriminators=discriminators, data=data))


def pick(settings: Settings, table: dict[str, str]) -> Settings:
    return {ours: settings[theirs] for ours, theirs in table.items()}


def hifigan_family(source: ModelSource, content: Settings, state: State) -> Pretrained:
    """Import HiFi-GAN, BigVGAN or APNet. Their trainers share tensor names, so the config tells them apart."""
    settings = source.settings("config.json", "args.json", stored=content.get("config"))
    discriminators = ImportedDiscriminators()
    if "generator_model" in settings:
        trainer, sizes, audio = "Coqui ", settings["generator_model_params"], _coqui_audio(source, settings["audio"])
        sizes = sizes | {"upsample_rates": sizes["upsample_factors"], "resblock": sizes["resblock_type"]}
        both = under("model_d.", state) or content.get("model_disc") or {}
        discriminators.add("mpd", under("mpd.", both))
        discriminators.add("msd", under("msd.", both))
        state = under("model_g.", state) or state
    elif "preprocess" in settings:
        assert source.config
        settings = _with_bases(settings, source.config)
        trainer, sizes = "Amphion ", settings["model"][settings["model"]["generator"]]
        audio = audio_from(settings["preprocess"], AMPHION_AUDIO)
        _amphion_discriminators(source, content, settings["model"], discriminators)
    else:
        trainer, sizes, audio = "", settings, audio_from(settings, HIFIGAN_AUDIO)
        audio["framing"] = "centered" if "ASP_channel" in settings else "same"
        _original_discriminators(source, settings, discriminators)

    model = _generator(source, sizes, state)
    table = names.APNET if model["kind"] == "apnet" else names.upsampler(len(model["block_kernels"]))
    config, title = build_config(audio, model, discriminators.settings), trainer + TITLES[model["kind"]]
    return Pretrained(source.name, title, config, names.rename(state, table), discriminators=discriminators.state)


def _generator(source: ModelSource, sizes: Settings, state: State) -> Settings:
    if "ASP_channel" in sizes:
        source.require(sizes, {key.replace("ASP", "PSP"): sizes[key] for key in APNET.values()})
        return {"kind": "apnet", **pick(sizes, APNET)}
    if not any(name.startswith("activation_post.") for name in state):
        return {"kind": "hifigan", **upsampler_from(sizes, sizes["resblock"])}
    source.require(sizes, {"resblock": "1"})
    return {
        "kind": "bigvgan",
        **pick(sizes, UPSAMPLER | {"activation": "activation", "log_scale": "snake_logscale"}),
        "output_tanh": sizes.get("use_tanh_at_final", True),
        "output_bias": sizes.get("use_bias_at_final", True),
    }


def _original_discriminators(source: ModelSource, settings: Settings, discriminators: ImportedDiscriminators) -> None:
    name = source.path.name
    found = source.discriminators(re.sub("^g_", "do_", name), name.replace("_generator", "_discriminator_optimizer"))
    discriminators.add("mpd", found.get("mpd"), periods=settings.get("mpd_reshapes"))
    discriminators.add("msd", found.get("msd"))
    spectral = found.get("mrd") or {}  # BigVGAN stores its MRD, multi-band or CQT discriminator here
    if any("conv_pres" in key for key in spectral):
        source.require(settings, {"cqtd_normalize_volume": False, "cqtd_dilations": [1, 2, 4]})
        hops, bins = settings["cqtd_hop_lengths"], settings["cqtd_bins_per_octaves"]
        discriminators.add_cqt(spectral, hops, bins, settings["cqtd_n_octaves"])
    elif any("band_convs" in key for key in spectral):
        discriminators.add("band_mrd", spectral, windows=settings.get("mbd_fft_sizes"))
    else:
        discriminators.add("mrd", spectral, resolutions=settings.get("resolutions"))


def _with_bases(settings: Settings, path: Path, depth: int = 0) -> Settings:
    """Merge in Amphion's `base_config` files. Their paths start at Amphion's root, which is some folder above."""
    base = settings.get("base_config")
    found = [folder / base for folder in path.resolve().parents if base and (folder / base).is_file()]
    return merge(_with_bases(read_settings(found[0]), path, depth + 1), settings) if found and depth < 9 else settings


def _amphion_discriminators(
    source: ModelSource, content: Settings, model: Settings, discriminators: ImportedDiscriminators
) -> None:
    for number, name in enumerate(model.get("discriminators", []), 1):
        own = source.path.name.replace("model.", f"model_{number}.")
        state = under("", content.get(f"{name}_state_dict") or source.discriminators(own))
        settings = model.get(name, {})
        if name == "mssbcqtd" and state:
            discriminators.add_cqt(state, settings["hop_lengths"], settings["bins_per_octaves"], settings["n_octaves"])
        elif name == "mpd":
            discriminators.add(name, state, periods=settings.get("mpd_reshapes"), last_stride=3)
        else:
            discriminators.add({"msstftd": "ms_stft"}.get(name, name), state, resolutions=settings.get("resolutions"))


def _coqui_audio(source: ModelSource, audio: Settings) -> Settings:
    """Express Coqui's normalised decibel mel as a gain and an offset on our natural-log mel."""
    source.require(audio, {"preemphasis": 0, "stats_path": None, "stft_pad_mode": "reflect"})
    gain = audio.get("spec_gain", 20) / (1 if audio.get("log_func") == "np.log" else math.log(10))
    offset, limits = 0.0, None
    if not audio.get("do_amp_to_db_mel", True):
        raise TenutoError(f"{source.name} takes mels with no logarithm, which tenuto does not make.")
    if audio["signal_norm"]:
        high = audio["max_norm"]
        low = -high if audio["symmetric_norm"] else 0
        slope = (high - low) / -audio["min_level_db"]
        gain, offset = gain * slope, high - slope * audio["ref_level_db"]
        limits = (low, high) if audio["clip_norm"] else None
    scale = {"mel_floor": 1e-8, "mel_gain": gain, "mel_offset": offset, "mel_limits": limits}
    return audio_from(audio, COQUI_AUDIO) | {"framing": "centered", "power_epsilon": 0, **scale}


def vocos(source: ModelSource, content: Settings, state: State) -> Pretrained:
    settings = source.settings("config.yaml")
    settings = settings["model"]["init_args"] if "model" in settings else settings
    classes = {"feature_extractor": "MelSpectrogramFeatures", "backbone": "VocosBackbone", "head": "ISTFTHead"}
    source.require({part: settings[part]["class_path"].split(".")[-1] for part in classes}, classes)
    features, backbone, head = (settings[part].get("init_args", {}) for part in classes)
    n_fft, hop, padding = head["n_fft"], head["hop_length"], head.get("padding", "same")
    source.require({"padding": "center"} | features, {"n_fft": n_fft, "hop_length": hop, "padding": padding})
    scale = features.get("mel_scale", "htk")  # mel_scale, norm, f_min and f_max come from a common fork
    known = ("sample_rate", "n_fft", "hop_length", "n_mels", "padding", "mel_scale", "norm", "f_min", "f_max")
    source.require(features, dict.fromkeys(features.keys() - known))
    source.require({"norm": features.get("norm") or "none"}, {"norm": "none" if scale == "htk" else "slaney"})
    ends = features.get("f_min", 0), features.get("f_max")
    sizes = (features.get("sample_rate", 24000), n_fft, n_fft, hop, backbone["input_channels"], *ends)
    audio = dict(zip(AUDIO, sizes, strict=True)) | {"mel_scale": scale, "power_epsilon": 0, "mel_floor": 1e-7}
    audio["framing"] = "centered" if padding == "center" else "same"
    discriminators = ImportedDiscriminators()
    discriminators.add("mpd", under("multiperioddisc.", state))
    if any("band_convs" in name for name in state):
        discriminators.add("band_mrd", under("multiresddisc.", state))
    elif source.with_discriminators and under("multiresddisc.", state):
        warn(f"dropped the MRD of {source.name}: it is an early form, without bands.")
    generator = names.rename({name: tensor for name, tensor in state.items() if "disc." not in name}, names.VOCOS)
    config = build_config(audio, {"kind": "vocos", **pick(backbone, VOCOS)}, discriminators.settings)
    return Pretrained(source.name, "Vocos", config, generator, discriminators=discriminators.state)
