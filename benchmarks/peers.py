"""Models with random weights that other trainers' own packages build and save.

Each function writes one into a folder. It returns that package's waveform, and tenuto's from the files.
"""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import yaml
from common import load_voice
from torch import Tensor, nn

import tenuto
from tenuto.data.audio import Wave

TEXT = "the harbour was quiet."
Waves = tuple[Tensor, Wave]


def _randomised(model: nn.Module) -> Any:
    """A layer that starts at zero would hide the layers before it."""
    for weight in model.requires_grad_(False).parameters():
        weight.add_(0.02 * torch.randn_like(weight))
    return model.eval()


def _vocoded(folder: Path, mel: Tensor) -> Wave:
    vocoder = tenuto.load(folder, "cpu")
    assert isinstance(vocoder, tenuto.Vocoder)
    return vocoder.vocode(mel[0].numpy())


def _said(path: Path, **names: Any) -> Wave:
    return load_voice(path).say(TEXT, noise=0, duration_noise=0, pause=0, **names)


def _save_as_coqui(folder: Path, model: nn.Module, config: Any) -> None:
    import_module("trainer.io").save_model(config, model, folder / "best_model.pth", current_step=1, epoch=1)
    config.save_json(folder / "config.json")


def coqui_hifigan(folder: Path) -> Waves:
    config = import_module("TTS.vocoder.configs").HifiganConfig()
    model, mel = _randomised(import_module("TTS.vocoder.models.gan").GAN(config)), torch.randn(1, 80, 40)
    _save_as_coqui(folder, model, config)
    return model.model_g(mel), _vocoded(folder, mel)


def coqui_vits(folder: Path) -> Waves:
    """With three speakers and two languages."""
    configs, languages = import_module("TTS.tts.configs.vits_config"), folder / "languages.json"
    languages.write_text(json.dumps({"de": 0, "en": 1}), encoding="utf-8")
    arguments = configs.VitsArgs(use_speaker_embedding=True, inference_noise_scale=0.0, inference_noise_scale_dp=0.0)
    arguments.use_language_embedding, arguments.language_ids_file = True, str(languages)
    config = configs.VitsConfig(model_args=arguments, speakers=["anna", "ben", "cyrus"], text_cleaner="basic_cleaners")
    model = _randomised(import_module("TTS.tts.models.vits").Vits(config))
    _save_as_coqui(folder, model, model.config)
    ids, second = torch.tensor([model.tokenizer.text_to_ids(TEXT)]), torch.tensor([1])
    wave = model.inference(ids, {"speaker_ids": second, "language_ids": second})["model_outputs"]
    return wave, _said(folder, speaker="ben", language="en")


def vocos(folder: Path, padding: str) -> Waves:
    frames = {"n_fft": 1024, "hop_length": 256, "padding": padding}
    parts = {
        "feature_extractor": ("feature_extractors.MelSpectrogramFeatures", {"sample_rate": 24000, "n_mels": 100}),
        "backbone": ("models.VocosBackbone", {"input_channels": 100, "dim": 512, "intermediate_dim": 1536}),
        "head": ("heads.ISTFTHead", {"dim": 512}),
    }
    config = {
        part: {
            "class_path": f"vocos.{name}",
            "init_args": sizes | ({"num_layers": 8} if part == "backbone" else frames),
        }
        for part, (name, sizes) in parts.items()
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")
    model = _randomised(import_module("vocos").Vocos.from_hparams(folder / "config.yaml"))
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    mel = model.feature_extractor(0.1 * torch.randn(1, 10240))
    return model.decode(mel), _vocoded(folder, mel)


def piper(folder: Path) -> Waves:
    """With three speakers, at the size that Piper calls x-low."""
    sizes = {"inter_channels": 96, "hidden_channels": 96, "filter_channels": 384}
    model = _randomised(import_module("piper.train.vits.lightning").VitsModel(num_speakers=3, mos_metric=None, **sizes))
    trainer = import_module("lightning").Trainer(accelerator="cpu", logger=False, default_root_dir=folder)
    trainer.strategy.connect(model)
    trainer.save_checkpoint(folder / "last.ckpt")
    symbols = import_module("piper.phoneme_ids")
    config = {"audio": {"sample_rate": 22050}, "phoneme_type": "text", "phoneme_id_map": symbols.DEFAULT_PHONEME_ID_MAP}
    config |= {"speaker_id_map": {"anna": 0, "ben": 1, "cyrus": 2}}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    ids = torch.tensor([symbols.phonemes_to_ids(list(TEXT))])
    wave = model(ids, torch.tensor([ids.shape[1]]), [0, 1, 0], torch.tensor([1]))
    return wave, _said(folder / "last.ckpt", speaker="ben")
