"""Exporting a voice as a folder that transformers' VitsModel and AutoTokenizer open."""

import json
import re
import unicodedata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from tenuto.checkpoints.format import FORMAT
from tenuto.checkpoints.pretrained import Pretrained, load_matching
from tenuto.checkpoints.reader import export_metadata
from tenuto.checkpoints.upstream import names
from tenuto.checkpoints.upstream.transformers import FIXED, SYNTHESIS
from tenuto.checkpoints.upstream.vocoders import UPSAMPLER
from tenuto.data.text.vocabulary import TextConfig, Vocabulary
from tenuto.export.parity import compare, examples, refuse_if
from tenuto.export.piper import readings, warn_of_cleaners
from tenuto.models.hifigan import HiFiGANConfig
from tenuto.models.voice import VoiceConfig
from tenuto.runtime.messages import RunError, TenutoError, extra, warn

SIZES = {
    "channels": "hidden_size",
    "hidden_channels": "ffn_dim",
    "latent_channels": "flow_size",
    "text_layers": "num_hidden_layers",
    "text_kernel": "ffn_kernel_size",
    "heads": "num_attention_heads",
    "posterior_layers": "posterior_encoder_num_wavenet_layers",
    "couplings": "prior_encoder_num_flows",
    "coupling_layers": "prior_encoder_num_wavenet_layers",
}


def transformers_files(pretrained: Pretrained) -> dict[str, bytes]:
    config, model, vocabulary = pretrained.config, pretrained.config.model, pretrained.vocabulary
    if not isinstance(model, VoiceConfig) or not vocabulary:
        raise TenutoError(f"The transformers format is for voices, and {pretrained.name} is a vocoder. Try hifigan.")
    if model.latent != "learnt" or not isinstance(model.decoder, HiFiGANConfig):
        raise TenutoError(
            f"The transformers format cannot hold {pretrained.name}: it has only a learnt latent and HiFi-GAN's "
            "decoder. Export it as .onnx instead."
        )
    network, missing = pretrained.network()
    state = {name: tensor for name, tensor in network.state_dict().items() if name not in missing}
    stochastic, speakers = model.durations == "stochastic", len(vocabulary.speakers)
    limits = {
        "its tokenizer cannot give Piper's espeak phonemes": config.text.symbols == "espeak",
        "it has no decoder blocks of type 2": model.decoder.block_type == 2,
        "it has no output filter (train with model.output_filter=false stages.timbre=null)": model.output_filter,
        "it has no language embedding": "languages.weight" in state,
        "it has no embedding for a single speaker": "speakers.weight" in state and speakers == 1,
        "its duration predictor has other sizes": model.duration_epsilon != FIXED["layer_norm_eps"]
        or (stochastic and model.duration_channels not in (None, model.channels)),
    }
    refuse_if(limits, pretrained, "transformers")
    settings = {
        **{theirs: getattr(model, ours) for ours, theirs in SIZES.items()},
        **{theirs: getattr(model.decoder, ours) for ours, theirs in UPSAMPLER.items()},
        **{theirs: getattr(config.delivery, ours) for ours, theirs in SYNTHESIS.items()},
        "vocab_size": vocabulary.rows,
        "sampling_rate": config.audio.sample_rate,
        "spectrogram_bins": config.audio.n_fft // 2 + 1,
        "use_stochastic_duration_prediction": stochastic,
        "duration_predictor_filter_channels": len(state.get("durations.convs.0.bias", range(model.channels))),
        "num_speakers": speakers,
        "speaker_embedding_size": model.speaker_channels if speakers > 1 else 0,
        FORMAT: export_metadata(pretrained),
    }
    library = extra("transformers", "transformers")
    library.logging.disable_progress_bar()
    exported = library.VitsModel(library.VitsConfig(**FIXED, **settings))
    tensors = exported.state_dict()
    table = names.TRANSFORMERS + names.vits(len(model.decoder.block_kernels), stochastic)
    their_names = names.rename({name: name for name in tensors}, table)
    for name in load_matching(names.rename(tensors, table), state, pretrained.name)[0]:
        del tensors[their_names[name]]  # training-only tensors that the voice lacks
    if model.log_spectrogram:
        warn("the exported voice is for inference only: other trainers cannot use its posterior encoder.")
    warn_of_cleaners(vocabulary)
    tokenizer = _tokenizer(library, vocabulary, config.text)
    with TemporaryDirectory() as folder:
        try:
            exported.save_pretrained(folder, state_dict=tensors)
            tokenizer.save_pretrained(folder)
        except Exception as error:  # safetensors and tokenizers do not raise OSError when the disk is full
            raise RunError(f"Could not write the trial copy in {folder}: {error}. Make room, or set TMPDIR.") from None
        _name_tokenizer_class(Path(folder, "tokenizer_config.json"))
        _verify(library.VitsModel.from_pretrained(folder), library.AutoTokenizer.from_pretrained(folder), pretrained)
        return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}


def _tokenizer(library: Any, vocabulary: Vocabulary, text: TextConfig) -> Any:
    """A generic tokenizer, since VitsTokenizer can neither add BOS and EOS nor split accents from letters."""
    tokenizers = extra("tokenizers", "transformers")
    steps, regex = tokenizers.normalizers, tokenizers.Regex
    # Each special token is written as a private-use character, unless its id is also a letter's.
    by_id = {id: chr(0xE000 + id) for ids in vocabulary.special_tokens for id in ids}
    by_id |= {id: symbol for symbol, id in vocabulary.symbols.items()}
    bos, blank, eos = ("".join(by_id[id] for id in ids) for ids in vocabulary.special_tokens)
    form: Any = "NFC" if text.composed else "NFD"
    changed = readings(vocabulary, text, vocabulary.languages[0]).items()
    normalizers = [steps.NFC(), steps.Replace(regex(r"\s+"), " ")]
    if text.lowercase and not vocabulary.cleaners:  # str.lower gives a word's last sigma its own form
        normalizers += [steps.Replace(regex(r"(?<=\p{L})Σ(?!\p{L})"), "ς")]
    normalizers += [steps.Replace(old, new) for old, new in changed if unicodedata.normalize(form, old) != new]
    normalizers += [steps.NFC() if text.composed else steps.NFD()]
    normalizers += [steps.Replace(regex(f"[^{re.escape(''.join(vocabulary.symbols))}]"), ""), steps.Strip()]
    normalizers += [steps.Replace(regex("(?=.)|(?<!^)$"), blank)] * len(blank)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({symbol: id for id, symbol in by_id.items()}))
    tokenizer.normalizer = steps.Sequence(normalizers)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(regex("."), "isolated")
    special = [(symbol, id) for id, symbol in by_id.items() if symbol in bos + eos]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(f"{bos} $A {eos}".strip(), None, special)
    options = {"pad_token": blank or by_id[min(by_id)], "split_special_tokens": True}
    return library.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_input_names=["input_ids", "attention_mask"], **options
    )


def _name_tokenizer_class(path: Path) -> None:
    """transformers 5 saves the class as TokenizersBackend, which version 4 lacks. Both know the older name."""
    settings = json.loads(path.read_bytes()) | {"tokenizer_class": "PreTrainedTokenizerFast"}
    path.write_text(json.dumps(settings, indent=2), encoding="utf-8")


@torch.no_grad()
def _verify(model: Any, tokenizer: Any, pretrained: Pretrained) -> None:
    vocabulary = pretrained.vocabulary
    assert vocabulary
    readable = readings(vocabulary, pretrained.config.text, vocabulary.languages[0])
    letters = "".join(letter for letter, symbols in readable.items() if letter == symbols and letter.isalpha())
    if tokenizer(letters).input_ids != vocabulary.ids(letters):
        raise RunError("The exported tokenizer gave other ids than tenuto, so nothing was written.")
    model.noise_scale, model.noise_scale_duration, pairs = 0, 0, []
    for inputs, waveform in examples(pretrained):
        model.speaking_rate = 1 / inputs["scales"][1].item()
        pairs.append((model(inputs["input"], speaker_id=int(inputs.get("sid", 0))).waveform[0].numpy(), waveform))
    compare("VitsModel", pairs)
