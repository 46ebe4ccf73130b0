"""Reading a recipe and `key=value` overrides into a Config. Errors name the file and the line."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from difflib import get_close_matches
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple, cast, get_args, get_type_hints

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from tenuto.config import plugins
from tenuto.config.migration import HEADER, migrate
from tenuto.config.schema import ALIASES, AliasError, Config, config_class, flatten, without_aliases
from tenuto.config.stages import StageConfig
from tenuto.configs import BUILT_IN
from tenuto.dsp import AudioSpec
from tenuto.models.discriminators.spectral import LogSTFTConfig
from tenuto.models.generators import GeneratorConfig
from tenuto.models.voice import ModelConfig
from tenuto.runtime import limits
from tenuto.runtime.files import read_text
from tenuto.runtime.messages import TenutoError, nearest, warn

Inherit = Callable[[dict[str, Any]], dict[str, Any]]  # maps a recipe, not yet validated, to the keys that it inherits
# Other trainers' names for keys, where the spelling would suggest a wrong one.
MEANT = {"sr": "sample_rate", "upsample_rates": "strides", "filter_length": "n_fft", "grad_clip": "clip_norm"}
FOLLOW_THE_RATE = ("vocoder_quick", "vits_quick")
TIED_TO_THE_HOP = ("hifigan", "bigvgan", "rndvoc")  # generators whose own sizes depend on the hop or the FFT size


class Layer(NamedTuple):
    values: dict[str, Any]
    origins: dict[str, str]  # where each dotted key was written
    built_in: str = ""  # the name of the built-in recipe that it comes from


def load_recipe(
    recipe: str | Path, overrides: Sequence[str] = (), inherit: Inherit | None = None, gpu: bool = False
) -> Config:
    """`recipe` is a built-in name or a YAML file. Later layers win: its parents, itself, then the overrides.

    The keys that `inherit` returns, those of a pretrained model, win over built-in recipes but not over the user's.
    With `gpu`, the keys in a file's `gpu` section win over the same keys elsewhere in that file.
    """
    layers = read_layers(recipe, overrides, gpu)
    if inherit:
        inherited = inherit(reduce(merge, (layer.values for layer in layers)))
        layers.insert(sum(bool(layer.built_in) for layer in layers), Layer(inherited, {}))
    return to_config(_following_the_rate(layers), str(recipe))


def _following_the_rate(layers: list[Layer]) -> list[Layer]:
    """At another sample rate, our own recipes' sizes in samples keep about their durations, unless the user sets them.

    They change by a power of two, so that a window lasts from 43 to 85 ms.
    """
    built_in = [layer for layer in layers if layer.built_in]
    if not any(layer.built_in in FOLLOW_THE_RATE for layer in built_in):
        return layers
    own, given = (dict(flatten(_merged(part)[0])) for part in (built_in, layers[len(built_in) :]))
    rate, values = given.get("audio.sample_rate"), own | given
    kind = values.get("model.decoder.kind", values["model.kind"])
    if not isinstance(rate, int) or rate not in limits.SAMPLE_RATES or kind in TIED_TO_THE_HOP:
        return layers
    factor = 2.0 ** math.ceil(math.log2(rate / 24000))
    audio = {key: round(factor * getattr(AudioSpec, key)) for key in ("n_fft", "window", "hop")}
    if given.keys() & {"audio.n_fft", "audio.window"}:
        audio = {}
    scaled: dict[str, Any] = {"audio": audio, "data": {"segment": round(factor * own["data.segment"])}}
    windows = own.get("discriminators.log_stft.windows", LogSTFTConfig.windows)
    scaled["discriminators"] = {"log_stft": {"windows": [round(factor * size) for size in windows]}}
    return [*built_in, Layer(scaled, {}, built_in[-1].built_in), *layers[len(built_in) :]]


def read_layers(recipe: str | Path, overrides: Sequence[str], gpu: bool) -> list[Layer]:
    """A layer for each of the recipe's parents, for the recipe, and for each override."""
    written = [*_read_recipe(_find(str(recipe), Path())), *_read_overrides(overrides)]
    if not gpu and any("gpu" in layer.values for layer in written):
        _check_gpu_sections(written, str(recipe))
    for override in overrides:
        if override.startswith("gpu.") and not gpu:
            warn(f"{override} does nothing here, since it applies only to a run that began on a GPU.")
    return [each for layer in written for each in _for_device(layer, gpu)]


def to_config(layers: list[Layer], recipe: str) -> Config:
    """Merge the layers and check the result. `recipe` names them in messages."""
    values, origins, fmax_rate = _merged(layers)
    try:
        has_own_steps = any("train.steps" in layer.origins for layer in layers if not layer.built_in)
        config = _ending_with_stages(Config.from_dict(values), has_own_steps)
    except ValidationError as error:
        raise _explained(error.errors(), values, origins, recipe) from None
    except ValueError as error:
        raise TenutoError(f"{recipe}: {error}.") from None
    fmax, rate = config.audio.fmax, config.audio.sample_rate
    if fmax and 2 * fmax < rate != fmax_rate and not origins.get("audio.fmax", "").startswith("audio.fmax"):
        warn(f"audio.fmax is still {fmax:g} at {rate:,} Hz. Set it to null for the whole band, or to a frequency.")
    return config


def _merged(layers: list[Layer]) -> tuple[dict[str, Any], dict[str, str], int]:
    """The values, where each was written, and the sample rate for which audio.fmax was last set."""
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    fmax_rate = AudioSpec.sample_rate
    for layer in layers:
        kind = _kind(layer.values)
        if kind and _kind(values) not in (None, kind):
            del values["model"]  # the keys of one kind of generator do not apply to another
        decoder_kind = dict(flatten(layer.values)).get("model.decoder.kind")
        if decoder_kind and dict(flatten(values)).get("model.decoder.kind", "hifigan") != decoder_kind:
            values["model"] = {key: value for key, value in values.get("model", {}).items() if key != "decoder"}
        values = merge(values, layer.values)
        origins |= layer.origins
        if "audio.fmax" in dict(flatten(layer.values)):
            fmax_rate = values["audio"].get("sample_rate", AudioSpec.sample_rate)
    return values, origins, fmax_rate


def _for_device(layer: Layer, gpu: bool) -> list[Layer]:
    """Take the `gpu` section out of the layer. On a GPU it follows as a layer of its own."""
    values = dict(layer.values)
    section = values.pop("gpu", None) or {}
    if not isinstance(section, dict):
        raise TenutoError(f"{layer.origins['gpu']}: gpu should be a section of keys, such as `train: {{steps: 9000}}`.")
    origins = {key.removeprefix("gpu."): line for key, line in layer.origins.items() if key.startswith("gpu.")}
    rest = layer._replace(values=values)
    return [rest, _layer(section, origins, layer.built_in)] if gpu and section else [rest]


def _check_gpu_sections(written: list[Layer], recipe: str) -> None:
    """Refuse a wrong key or type under `gpu` on a CPU too. The rules between keys are checked only on a GPU."""
    values, origins, _ = _merged([each for layer in written for each in _for_device(layer, gpu=True)])
    try:
        Config.from_dict(values)
    except ValidationError as error:
        if problems := [each for each in error.errors() if each["type"] not in ("value_error", "missing")]:
            raise _explained(problems, values, origins, recipe) from None
    except ValueError:
        return


def _ending_with_stages(config: Config, has_own_steps: bool) -> Config:
    """A run ends with its last stage, if that has a length, unless the user stops it sooner."""
    last = config.schedule[-1]
    if not last.config.steps:
        return config
    if has_own_steps and config.train.steps > last.steps.stop:
        raise ValueError(
            f"train.steps is {config.train.steps:,}, but the stages end at step {last.steps.stop:,}. Leave it out, and "
            f"lengthen a stage, as in stages.{last.name}.steps={2 * len(last.steps)}"
        )
    return config if has_own_steps else replace(config, train=replace(config.train, steps=last.steps.stop))


def known_keys(section: Any = None, kind: str | None = None, prefix: str = "") -> Iterator[str]:
    """Every dotted key, sections included. With `kind`, the model's keys are those of that generator."""
    hints = get_type_hints(section or config_class())
    for name in (field.name for field in fields(section or config_class())):
        yield prefix + name
        for member in get_args(hints[name]) or [hints[name]]:
            if is_dataclass(member) and (kind is None or getattr(member, "kind", kind) == kind):
                yield from known_keys(member, None, f"{prefix}{name}.")


def _find(recipe: str, folder: Path, origin: str = "") -> Path:
    if recipe in BUILT_IN:
        return BUILT_IN[recipe]
    if (folder / recipe).is_file():
        return folder / recipe
    raise TenutoError(
        f"{origin}'{recipe}' is neither a file nor a recipe. Did you mean {nearest(recipe, BUILT_IN)}? "
        f"The recipes are {', '.join(BUILT_IN)}."
    )


def _read_recipe(path: Path, extended_by: tuple[Path, ...] = ()) -> list[Layer]:
    if path.resolve() in extended_by:
        raise TenutoError(f"{path} extends itself. Remove one `base:` line from the cycle.")
    if len(extended_by) > limits.DEPTH:
        raise TenutoError(f"{extended_by[0]} has over {limits.DEPTH} parent recipes in a chain. Merge some of them.")
    text = read_text(path, limits.RECIPE)
    try:
        limits.check_yaml(text)
        root = yaml.compose(text, yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise TenutoError(f"{path}:1: a recipe is a YAML mapping. Start it with a line such as `base: hifigan_v1`.")
        built_in = next((name for name, file in BUILT_IN.items() if path.samefile(file)), "")
        values = _plain(OmegaConf.create(text))
        layer = _layer(migrate(values) if HEADER.strip() in text else values, dict(_lines(root, path)), built_in)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise TenutoError(f"{path}:{line}: {error.problem}. Correct the YAML there; indent with spaces.") from None
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError, ValueError) as error:
        raise TenutoError(f"{path} is not a YAML recipe: {str(error).splitlines()[0]}.") from None
    if "base" not in layer.values:
        return [layer]
    base = _find(str(layer.values.pop("base")), path.parent, f"{layer.origins.get('base', path)}: ")
    return [*_read_recipe(base, (*extended_by, path.resolve())), layer]


def _layer(values: dict[str, Any], origins: dict[str, str], built_in: str = "") -> Layer:
    try:
        return Layer(without_aliases(values), {ALIASES.get(key, key): line for key, line in origins.items()}, built_in)
    except AliasError as error:
        raise TenutoError(f"{origins.get(error.alias, next(iter(origins.values())))}: {error}.") from None


def _lines(node: yaml.MappingNode, path: Path, prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in node.value:
        yield f"{prefix}{key.value}", f"{path}:{key.start_mark.line + 1}"
        if isinstance(value, yaml.MappingNode):
            yield from _lines(value, path, f"{prefix}{key.value}.")


def _read_overrides(overrides: Sequence[str]) -> Iterator[Layer]:
    given: dict[str, str] = {}
    # A change of generator goes first, wherever it was typed, since it discards the model's other keys.
    for override in sorted(overrides, key=lambda text: (not text.startswith("model.kind="), ".kind=" not in text)):
        key, _, value = map(str.strip, override.partition("="))
        if not key or not value or key.count(".") > limits.DEPTH:
            raise TenutoError(f"'{override}' is not of the form key=value, such as train.precision=bf16.")
        if (first := given.setdefault(ALIASES.get(key, key), f"{key}={value}")) != f"{key}={value}":
            raise TenutoError(f"{ALIASES.get(key, key)} is given twice, as {first} and as {key}={value}. Keep one.")
        try:
            limits.check_yaml(value)
            values = _plain(OmegaConf.from_dotlist([f"{key}={value}"]))
        except (yaml.YAMLError, OmegaConfBaseException, RecursionError, ValueError):
            raise TenutoError(f"{override}: the value is not valid YAML. Write a list as [1,2,3].") from None
        yield _layer(values, {key: override})


def _plain(config: Any) -> dict[str, Any]:
    """`${...}` is left as text, so that a recipe cannot read environment variables."""
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=False))


def merge(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Unlike OmegaConf.merge, this never resolves an interpolation, and leaves every wrong type to the validator."""
    merged = dict(old)
    for key, value in new.items():
        both = isinstance(value, dict) and isinstance(old.get(key), dict)
        merged[key] = merge(old[key], value) if both else value
    return merged


def _kind(values: dict[str, Any]) -> str | None:
    model = values.get("model")
    return str(model["kind"]) if isinstance(model, dict) and "kind" in model else None


def _explained(
    problems: list[ErrorDetails], values: dict[str, Any], origins: dict[str, str], recipe: str
) -> TenutoError:
    lines = (_explain(problem, _kind(values), origins, recipe) for problem in problems)
    return TenutoError("\n".join(dict.fromkeys(lines)))


def _explain(problem: ErrorDetails, kind: str | None, origins: dict[str, str], recipe: str) -> str:
    parts = [part for part in problem["loc"] if isinstance(part, str)]
    if parts[:2] == ["model", kind]:
        del parts[1]  # pydantic puts the generator's kind into the path
    if parts[:2] == ["model", "decoder"]:
        del parts[2:3]  # and the decoder's
    key = ".".join(parts)
    if problem["type"] == "value_error":  # a rule between several keys, so no single line is at fault
        return f"{recipe}: {key + ': ' if key else ''}{problem['ctx']['error']}."
    if key in ("model", "model.decoder"):
        origin = origins.get(f"{key}.kind", recipe)
        kinds = [config.kind for config in get_args(ModelConfig if key == "model" else GeneratorConfig)]
        kinds += [name for section, name in plugins.available() if section == "model"]
        cure = (
            "For a generator of your own, give --plugin FILE.py" if kind else "Set it, or extend a recipe with `base:`"
        )
        return f"{origin}: {key}.kind must be one of {', '.join(kinds)}. {cure}."
    if problem["type"] == "unexpected_keyword_argument":
        return _explain_unknown_key(key, isinstance(problem["input"], dict), kind, origins, recipe)
    if problem["type"] == "missing":
        section = key.rpartition(".")[0]
        origin = next((line for written, line in origins.items() if written.startswith(section)), recipe)
        return f"{origin}: {key} is missing. Add it, or check the spelling of {section}."
    expected = "should be a section of keys" if problem["type"] == "dataclass_type" else problem["msg"]
    expected = expected.removeprefix("Input ").replace("a valid tuple", "a list such as [1,2]")
    return f"{origins.get(key, recipe)}: {key} is {problem['input']!r}, but {expected}."


def _explain_unknown_key(key: str, is_section: bool, kind: str | None, origins: dict[str, str], recipe: str) -> str:
    from_plugin = is_section and key.rpartition(".")[0] in ("discriminators", "loss")
    key = next((written for written in origins if written.startswith(f"{key}.")), key)
    origin, keys = origins.get(key, recipe), [*known_keys(kind=kind), *ALIASES, "base"]
    if key.startswith("stages."):
        keys = list(known_keys(StageConfig, prefix=".".join(key.split(".")[:2]) + "."))
    if key in keys:
        return f"{origin}: write {key} in a recipe file, with each part nested on its own line."
    names = get_close_matches(key.split(".")[-1], {*MEANT, *(known.split(".")[-1] for known in keys)}, 1, 0.75)
    same_name = [known for known in keys for name in names if known.split(".")[-1] == MEANT.get(name, name)]
    plugin = " If a plug-in defines it, give --plugin FILE.py." if from_plugin else ""
    return f"{origin}: there is no key {key}. Did you mean {nearest(key, same_name or keys)}?{plugin}"
