"""Untrusted and oversized files are refused quickly, clearly and in little memory."""

import errno
import os
import shutil
import tracemalloc
import zipfile

import pytest
import torch

import tenuto
from helpers import TINY, stored, train
from tenuto.checkpoints import format as checkpoint
from tenuto.checkpoints.upstream.source import read_settings
from tenuto.cli import main
from tenuto.config.recipes import load_recipe
from tenuto.data.clips.tables import Table
from tenuto.runtime import limits
from tenuto.runtime.messages import RunError, TenutoError

ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(30))


@pytest.mark.parametrize("read", [load_recipe, read_settings])
@pytest.mark.parametrize(
    "text", [ALIAS_BOMB, "a: &a [*a]", "a: " + "[" * 5000, "#" * 2**21], ids=["aliases", "circle", "deep", "large"]
)
def test_yaml_that_expands_without_bound_is_refused(tmp_path, read, text):
    (tmp_path / "a.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(TenutoError, match=r"a\.yaml.* over"):
        read(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    "override",
    [
        "model.channels=1000000000",
        "audio.n_fft=1073741824",
        "discriminators.msd.scales=1000000",
        "discriminators.mpd.width=1e9",
        "data.workers=100000",
        f"discriminators.mpd.periods={[2] * 100}",
    ],
)
def test_huge_sizes_are_refused(override):
    with pytest.raises(TenutoError, match="the limit is"):
        load_recipe(TINY, [override])


def test_a_long_chain_of_base_recipes_is_refused(tmp_path):
    for number in range(30):
        (tmp_path / f"{number}.yaml").write_text(f"base: {number + 1}.yaml", encoding="utf-8")
    with pytest.raises(TenutoError, match="over 20 parent recipes"):
        load_recipe(tmp_path / "0.yaml")


def test_a_recipe_never_reads_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    (tmp_path / "a.yaml").write_text("base: vits\ntext: {language: '${oc.env:SECRET}'}", encoding="utf-8")
    config = load_recipe(tmp_path / "a.yaml", ["text.test_sentences=['${oc.env:SECRET}']"])
    assert config.text.language == config.text.test_sentences[0] == "${oc.env:SECRET}"


@pytest.mark.parametrize(
    ("size", "words"), [(2**30, r"list\.txt:3: the line is over"), (2**32, "the limit for a file")]
)
def test_a_list_past_a_limit_is_refused_in_little_memory(tmp_path, size, words):
    (tmp_path / "list.txt").write_text("a|b\nc|d\ne|", encoding="utf-8")
    os.truncate(tmp_path / "list.txt", size)  # sparse
    tracemalloc.start()
    with pytest.raises(TenutoError, match=words):
        Table(tmp_path / "list.txt")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**21


def test_lines_just_inside_the_limit_are_read(tmp_path):
    (tmp_path / "list.txt").write_text(("a|" + "b" * (limits.LINE - 10) + "\n") * 5, encoding="utf-8")
    assert len(Table(tmp_path / "list.txt").lines) == 5


def test_an_oversized_text_is_refused(tmp_path, capsys):
    (tmp_path / "book.txt").touch()
    os.truncate(tmp_path / "book.txt", limits.TEXT + 1)
    assert main(["say", "any", "-f", str(tmp_path / "book.txt"), "-o", str(tmp_path / "a.wav")]) == 2
    assert "book.txt is over 16,777,216 bytes" in capsys.readouterr().err


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda file: file["config"]["model"].update(channels=16384, upsample_kernels=[4096, 4096]), "far larger"),
        (lambda file: file["config"]["model"].update(block_dilations=[[16000] * 2] * 2), "frames to each side"),
        (lambda file: file["config"]["audio"].update(n_fft=2**34), "damaged"),
        (lambda file: file["state"]["generator"].update(more=torch.zeros(1).expand(2**40)), "damaged"),
        (lambda file: file["state"].update(generator=[1]), "damaged"),
        (lambda file: file["progress"].update(step="many"), "damaged"),
        (lambda file: file.update(more=Call(bytearray, 2**45)), "damaged"),
    ],
)
def test_a_checkpoint_cannot_ask_for_more_than_it_holds(model, tmp_path, change, words):
    change(content := stored(model / "checkpoints/final.pt"))
    content["state"].pop("average")
    torch.save(content, tmp_path / "theirs.pt")
    with pytest.raises(TenutoError, match=words):
        tenuto.load(tmp_path / "theirs.pt")


def test_a_zip_bomb_is_refused(model, tmp_path):
    with zipfile.ZipFile(shutil.copy(model / "checkpoints/final.pt", tmp_path), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data/99999", bytes(2**25))
    with pytest.raises(TenutoError, match="damaged"):
        tenuto.load(tmp_path / "final.pt")


def test_file_names_cannot_escape_the_run_folder_or_control_the_terminal(corpus, tmp_path, capsys):
    (corpus / "babble_000.wav").rename(corpus / "..\x1b]0;x\x07<b>[red].wav")
    (listing := tmp_path / "deep" / "list.txt").parent.mkdir()
    listing.write_text(f"../{corpus.name}/..\x1b]0;x\x07<b>[red].wav\n\x1b[2J[bold]gone.wav\n", encoding="utf-8")
    before = set(tmp_path.rglob("*"))
    train(corpus, run := tmp_path / "run", validation=listing, steps=1)
    assert all(path.is_relative_to(run) for path in set(tmp_path.rglob("*")) - before)
    assert [path.name for path in (run / "samples/real").iterdir()] == ["0_____0_x__b__red_.wav"]
    printed = "".join(capsys.readouterr())
    assert "\x1b" not in printed
    assert r"\x1b[2J[bold]gone.wav" in printed


def test_flipped_bits_are_refused_by_every_command(model, corpus, tmp_path, capsys):
    content = bytearray((model / "checkpoints/final.pt").read_bytes())
    weight = stored(model / "checkpoints/final.pt")["state"]["average"]["input.bias"]
    content[content.index(weight.numpy().tobytes())] ^= 1
    (bad := tmp_path / "bad.pt").write_bytes(content)
    for command in (
        ["vocode", bad, corpus, "-o", tmp_path / "out"],
        ["export", bad, "-o", tmp_path / "out.safetensors"],
        ["train", TINY, "--from", bad, "--data", corpus, "--out", tmp_path / "run"],
    ):
        assert main(list(map(str, command))) == 2
        assert "bad.pt is damaged" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("failure", "raised"),
    [
        (MemoryError(), RunError),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), RunError),
        (RuntimeError(f"unable to mmap 9 bytes from file: {os.strerror(errno.ENOMEM)} (12)"), RunError),
        (OSError(errno.EMFILE, "Too many open files"), OSError),
    ],
)
def test_a_failure_of_the_machine_is_not_damage(model, monkeypatch, failure, raised):
    def load(*_, **__):
        raise failure

    monkeypatch.setattr(torch, "load", load)
    with pytest.raises(raised, match=r"Memory ran out|Too many open files"):
        checkpoint.newest(model)


def test_a_checkpoint_that_is_pruned_while_it_is_read_gives_way_to_the_next(model, tmp_path, monkeypatch, capsys):
    run, load = shutil.copytree(model, tmp_path / "run"), torch.load
    old, new = run / "checkpoints/step_00000006.pt", run / "checkpoints/step_00000007.pt"

    def prune_and_load(path, **options):
        if path == old:
            old.rename(new)
        return load(path, **options)

    monkeypatch.setattr(torch, "load", prune_and_load)
    assert checkpoint.newest(run, lazy=True)[0] == new
    assert not capsys.readouterr().err
