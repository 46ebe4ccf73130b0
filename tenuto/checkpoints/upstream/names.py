"""Translating other trainers' tensor names into tenuto's. Each table is a list of substitutions, applied in order."""

import re
from collections.abc import Callable

from tenuto.checkpoints.pretrained import WEIGHT_G, WEIGHT_V, State

Table = list[tuple[str, str | Callable[[re.Match[str]], str]]]

# We recompute windows, filters and CQT kernels. Coqui's speaker encoder is not part of the voice.
IGNORED = (
    r"\.(filter|window)$|\.(cqt_transform|resample)\.|"
    r"^(feature_extractor\.mel_spec|melspec_loss|audio_transform|speaker_encoder)\."
)
NORMS: Table = [
    (r"weight_orig$", "parametrizations.weight.original"),
    (r"weight_([uv])_spectral$", r"parametrizations.weight.0._\1"),
    (r"weight_g$", WEIGHT_G),
    (r"weight_v$", WEIGHT_V),
]
BLOCKS: Table = [(r"(?<=\d\.)convs2\.", "plain."), (r"(?<=\d\.)convs1?\.(?=\d)", "dilated.")]
APNET: Table = [
    (r"^ASP_output_conv", "amplitude.outputs.0"),
    (r"^PSP_output_R_conv", "phase.outputs.0"),
    (r"^PSP_output_I_conv", "phase.outputs.1"),
    (r"^ASP_", "amplitude."),
    (r"^PSP_", "phase."),
    (r"input_conv", "input"),
    (r"ResNet", "blocks"),
    *BLOCKS,
]
VOCOS: Table = [
    (r"^backbone\.embed", "input"),
    (r"^backbone\.norm", "input_norm"),
    (r"^backbone\.convnext", "blocks"),
    (r"^backbone\.final_layer_norm", "output_norm"),
    (r"^head\.out", "head"),
    (r"dwconv", "depthwise"),
    (r"pwconv1", "expand"),
    (r"pwconv2", "project"),
    (r"gamma", "scale"),
]
COQUI: Table = [  # to the names of the original VITS
    (r"^text_encoder", "enc_p"),
    (r"^posterior_encoder", "enc_q"),
    (r"^duration_predictor", "dp"),
    (r"^waveform_decoder\.cond_layer", "dec.cond"),
    (r"^waveform_decoder", "dec"),
    (r"^flow\.flows\.(\d+)", lambda match: f"flow.flows.{2 * int(match[1])}"),
    (r"^(dp\.(?:post_)?flows)\.([1-9])", lambda match: f"{match[1]}.{2 * int(match[2]) - 1}"),
    (r"translation$", "m"),
    (r"log_scale$", "logs"),
]
DISCRIMINATORS: Table = [
    (r"^(discriminators|nets)\.", ""),
    (r"\.conv\.", "."),  # a level that only Amphion has
    (r"(band_)?convs", "layers"),
    (r"conv_post", "output"),
    (r"conv_pres", "octaves"),
]


def upsampler(blocks: int) -> Table:
    """The table for HiFi-GAN, BigVGAN and VITS's decoder, with `blocks` residual blocks in each stage."""
    return [
        (r"\bconv_pre\b", "input"),
        (r"\bconv_post\b", "output"),
        (r"\bups\.(\d+)(\.0)?", r"stages.\1.upsample"),
        (r"\bresblocks\.(\d+)", lambda match: "stages.{}.blocks.{}".format(*divmod(int(match[1]), blocks))),
        (r"^activation_post", "activation"),
        (r"\.act\.", "."),
        *BLOCKS,
    ]


def vits(blocks: int, stochastic: bool) -> Table:
    return [
        (r"^dec\.cond", "decoder_speaker"),
        *upsampler(blocks),
        (r"^dec\.", "decoder."),
        (r"^emb_g", "speakers"),
        (r"^emb_l", "languages"),
        (r"gamma$", "weight"),
        (r"beta$", "bias"),
        (r"encoder\.attn_layers\.(\d+)", r"layers.\1.attention"),
        (r"encoder\.norm_layers_1\.(\d+)", r"layers.\1.attention_norm"),
        (r"encoder\.norm_layers_2\.(\d+)", r"layers.\1.output_norm"),
        (r"encoder\.ffn_layers\.(\d+)\.conv_1", r"layers.\1.expand"),
        (r"encoder\.ffn_layers\.(\d+)\.conv_2", r"layers.\1.project"),
        (r"conv_([qkvo])\b", lambda match: {"q": "query", "k": "key", "v": "value", "o": "output"}[match[1]]),
        (r"emb_rel_k", "relative_keys"),
        (r"emb_rel_v", "relative_values"),
        (r"^enc_p\.emb", "enc_p.embedding"),
        (r"^enc_p", "text_encoder"),
        (r"^enc_q", "posterior"),
        (r"enc\.in_layers\.(\d+)", r"stack.layers.\1.input"),
        (r"enc\.res_skip_layers\.(\d+)", r"stack.layers.\1.output"),
        (r"enc\.cond_layer", "stack.speaker"),
        (r"^dp\.cond_lang", "dp.conditioning.language"),
        (r"^dp\.cond\.", "dp.conditioning.speaker."),
        (r"^dp\.post_flows", "dp.posterior_flows"),
        (r"flows\.0\.m$", "flow.shift"),
        (r"flows\.0\.logs$", "flow.log_scale"),
        (r"(?:^flow\.)?flows\.(\d+)", lambda match: f"flow.couplings.{int(match[1]) // 2}"),
        (r"^dp\.post_", "dp.frames."),
        (r"^dp\.(?=pre|convs|proj)", "dp.text." if stochastic else "dp."),
        (r"convs\.convs_sep\.(\d)", r"layers.\1.depthwise"),
        (r"convs\.convs_1x1\.(\d)", r"layers.\1.pointwise"),
        (r"convs\.norms_1\.(\d)", r"layers.\1.depthwise_norm"),
        (r"convs\.norms_2\.(\d)", r"layers.\1.pointwise_norm"),
        (r"^dp\.(conv|norm)_(\d)", lambda match: f"dp.{match[1]}s.{int(match[2]) - 1}"),
        (r"\.pre\.", ".input."),
        (r"\.(proj|post)\.", ".output."),
        (r"^dp", "durations"),
    ]


def rename(state: State, table: Table) -> State:
    renamed = {}
    for name, tensor in state.items():
        if name.endswith(("_u", "_v")) and name[:-1] + "orig" in state:  # spectral norm also has a `weight_v`
            name += "_spectral"
        if not re.search(IGNORED, name):
            for pattern, replacement in table + NORMS:
                name = re.sub(pattern, replacement, name)
            renamed[name] = tensor
    return renamed


def shape(state: State, layer: str) -> tuple[int, ...]:
    """The shape of a layer's weight, with or without weight norm or spectral norm."""
    spellings = (f"{layer}.{ending}" for ending in (WEIGHT_V, "parametrizations.weight.original"))
    return tuple(state[next((name for name in spellings if name in state), f"{layer}.weight")].shape)


def count(state: State, modules: str) -> int:
    """The length of a module list."""
    return len({name[len(modules) + 1 :].split(".")[0] for name in state if name.startswith(f"{modules}.")})
