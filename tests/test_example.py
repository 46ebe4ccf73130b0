"""examples/train_vocoder.py, which trains with the core alone."""

import re
from pathlib import Path
from runpy import run_path

from helpers import CPU, ROOT, assert_identical, python, stored, tiny, train
from tenuto.config.recipes import load_recipe

EXAMPLE = ROOT / "examples" / "train_vocoder.py"


def settings(config):
    sections = {"AUDIO": config.audio, "MODEL": config.model, "LOSS": config.loss, "OPTIMIZER": config.optimizer}
    sizes = {"BATCH_SIZE": config.train.batch_size, "SEGMENT": config.data.segment}
    return sections | sizes | {"DISCRIMINATORS": config.discriminators.enabled}


def test_it_is_short_and_has_the_published_settings():
    example, published = run_path(str(EXAMPLE)), settings(load_recipe("hifigan_v1"))
    assert {name: example[name] for name in published} == published
    assert len(EXAMPLE.read_text(encoding="utf-8").splitlines()) <= 80


def test_it_imports_only_the_core():
    code = f"import runpy, sys; runpy.run_path({str(EXAMPLE)!r})\n"
    code += "for name, module in sys.modules.items(): name.startswith('tenuto') and print(module.__file__)"
    paths = [Path(line).resolve() for line in python("-c", code).splitlines()]
    assert sum(len(path.read_text(encoding="utf-8").splitlines()) for path in paths) <= 3500
    assert not [path for path in paths if re.search("voice|vits|text|stag|recovery|cuda", str(path.relative_to(ROOT)))]


def test_it_gives_the_weights_of_tenuto_train(corpus, tmp_path, capsys):
    example = run_path(str(EXAMPLE))["train"]
    example.__globals__.update(settings(tiny()))
    example(corpus, tmp_path / "example.pt", 6, CPU)
    error = float(capsys.readouterr().out.split()[-1])
    final = stored(train(corpus, tmp_path / "run"))
    assert_identical(stored(tmp_path / "example.pt"), final["state"])
    assert abs(error - final["progress"]["best"]) < 0.01 * error
