"""The folders at the top of the repository arrive inside `tenuto`, however it is obtained."""

import os
import re
import shutil
import tomllib
import zipfile
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from helpers import ROOT, TINY, python
from tenuto.evaluation.metrics import INSTALL_RESEMBLYZER
from tenuto.runtime.messages import EXTRAS

FOLDERS = ("models", "data", "configs")


@pytest.fixture
def clone(tmp_path):
    root = tmp_path / "clone"
    for folder in ("tenuto", *FOLDERS):
        shutil.copytree(ROOT / folder, root / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "requirements.txt", "README.md", "LICENSE", "train.py"):
        shutil.copy(ROOT / name, root)
    return root


def test_the_wheel_holds_the_tree_and_trains(clone, corpus, tmp_path):
    expected = {f"tenuto/{path.name}" for path in (clone / "tenuto").glob("*.*")}
    expected |= {path.relative_to(clone).as_posix() for path in (clone / "tenuto").rglob("*.py")}
    for folder in FOLDERS:
        expected |= {f"tenuto/{path.relative_to(clone).as_posix()}" for path in (clone / folder).rglob("*.*")}
    python("-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", clone)  # by way of the sdist
    with zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(tmp_path / "site")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert str(tmp_path / "site") in python("-c", "import tenuto.data; print(tenuto.data.__file__)", **options)
    arguments = ["train", TINY, "--data", corpus, "--out", "run", "--steps", 1, "data.workers=1"]
    assert "Finished at step 1" in python("-m", "tenuto", *arguments, **options)


def test_the_message_about_an_extra_names_all_its_packages():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    del declared["dev"]
    assert {name: " ".join(each.split(">=")[0] for each in packages) for name, packages in declared.items()} == EXTRAS


def test_make_test_installs_resemblyzer_as_the_message_says():
    assert INSTALL_RESEMBLYZER in (ROOT / "Makefile").read_text(encoding="utf-8")


def test_a_clone_without_symlinks_finds_its_folders(clone):
    for folder in FOLDERS:
        (clone / "tenuto" / folder).unlink()
        (clone / "tenuto" / folder).write_text(f"../{folder}", encoding="utf-8")
    code = "import tenuto.configs, tenuto.data.audio; print(tenuto.configs.__file__, tenuto.data.audio.__file__)"
    assert python("-c", code, cwd=clone).count(str(clone)) == 2


def test_the_guides_new_generator_takes_a_file_a_member_of_the_union_and_a_recipe(clone, corpus):
    guide = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    for language, path in (("python", "models/stairs.py"), ("yaml", "configs/stairs.yaml")):
        (clone / path).write_text(re.search(f"```{language}\n(.*?)```", guide, re.DOTALL)[1], encoding="utf-8")
    union = clone / "models/generators.py"
    member = "from tenuto.models.stairs import StairsConfig\nGeneratorConfig = StairsConfig | "
    union.write_text(union.read_text(encoding="utf-8").replace("GeneratorConfig = ", member), encoding="utf-8")
    commands = [
        ["train", "stairs", "--data", str(corpus), "--out", "run", "--steps=2", "train.reconstruction_steps=1"],
        ["vocode", "run", str(corpus / "babble_000.wav"), "-o", "copy.wav"],
        ["export", "run", "-o", "stairs.safetensors"],
    ]
    printed = python("-c", f"from tenuto.cli import main; assert not any(map(main, {commands!r}))", cwd=clone)
    assert all(fact in printed for fact in ("stairs, 0.10 M parameters", "copy.wav: 0.5 s", "matched PyTorch"))


def test_the_offline_route_to_a_gpu_has_every_requirement():
    lines = (ROOT / "benchmarks/gpu-wheels.txt").read_text(encoding="utf-8").splitlines()
    wheels = {canonicalize_name(Requirement(line).name) for line in lines if not line.startswith("#")}
    present = {name for line in lines if line.startswith("# On the machine:") for name in line.split()[4:]}

    def names(requirements):
        wanted = (each for each in map(Requirement, requirements) if not each.marker or each.marker.evaluate())
        return {canonicalize_name(each.name) for each in wanted}

    present |= {name for package in present for name in names(requires(package) or [])}
    needed = names((ROOT / "requirements.txt").read_text(encoding="utf-8").splitlines())
    needed |= {name for package in wheels for name in names(requires(package) or [])}
    assert needed - wheels - present == {"av"}  # it is large, and the GPU tests read only WAV
