"""The folders at the top of the repository arrive inside `tenuto`, however it is obtained."""

import os
import shutil
import zipfile

import pytest

from helpers import ROOT, TINY, python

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
    expected |= {f"tenuto/upstream/{path.name}" for path in (clone / "tenuto/upstream").iterdir()}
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


def test_a_clone_without_symlinks_finds_its_folders(clone):
    for folder in FOLDERS:
        (clone / "tenuto" / folder).unlink()
        (clone / "tenuto" / folder).write_text(f"../{folder}", encoding="utf-8")
    code = "import tenuto.configs, tenuto.data.loader; print(tenuto.configs.__file__, tenuto.data.loader.__file__)"
    assert python("-c", code, cwd=clone).count(str(clone)) == 2
