"""Two CPU ranks through torchrun, beside one process."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from itertools import islice

import psutil
import pytest
import torch

from helpers import ROOT, TINY, TINY_VOICE, TORCHRUN, python, stored, train
from tenuto.checkpoints import format as checkpoint
from tenuto.config.recipes import load_recipe
from tenuto.runtime.distributed import Ranks
from tenuto.runtime.messages import TenutoError
from tenuto.training.dataset import load_data
from tenuto.training.logs import read_metrics

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals")


def curves(run):
    lines = list(read_metrics(run))
    return {
        (line["step"], key): line[key] for line in lines for key in line if key.startswith(("loss/", "val/", "grad"))
    }


@contextmanager
def two_ranks(corpus, run, *options):
    command = [sys.executable, *TORCHRUN, ROOT / "train.py", TINY, "--data", corpus, "--out", run, "--device=cpu"]
    process = psutil.Popen(
        [*map(str, command), "--steps=99999", *options], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    ranks, deadline = [], time.monotonic() + 300
    try:
        while not any(line["step"] > 4 for line in read_metrics(run)):
            assert process.poll() is None, process.stdout.read()
            assert time.monotonic() < deadline
            time.sleep(0.05)
        ranks = sorted(process.children(), key=lambda child: child.environ()["RANK"])
        yield process, ranks
    finally:
        for each in [*ranks, process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()


def test_two_ranks_follow_one_process_save_once_on_a_signal_and_resume_alone(corpus, tmp_path):
    options = "train.batch_size=5", "data.held_out=0.3", "train.micro_batch=2"  # shares of 3 and 2
    with two_ranks(corpus, tmp_path / "two", *options, "train.save_every=99999") as (process, ranks):
        os.kill(ranks[1].pid, signal.SIGTERM)
        printed = process.communicate(timeout=120)[0]
    assert printed.count("Stopped at step") == printed.count("split over 2 processes") == 1
    last = max(checkpoint.numbered(tmp_path / "two"))
    assert last == max(line["step"] for line in read_metrics(tmp_path / "two"))

    train(corpus, tmp_path / "one", *options, steps=4)
    alone, shared = curves(tmp_path / "one"), curves(tmp_path / "two")
    assert {key: shared[key] for key in alone} == pytest.approx(alone, rel=2e-3)
    assert len(list((tmp_path / "two/samples/real").iterdir())) > 1
    assert stored(train(corpus, tmp_path / "two", *options, steps=last + 2))["progress"]["step"] == last + 2


def test_a_dead_rank_ends_the_run_and_it_resumes(corpus, tmp_path):
    train(corpus, tmp_path / "run", steps=2)
    with two_ranks(corpus, tmp_path / "run") as (process, ranks):
        ranks[1].kill()
        printed = process.communicate(timeout=120)[0]
    assert process.returncode
    assert "Resuming at step 2" in printed
    assert "error: Another rank has stopped" in printed
    train(corpus, tmp_path / "run", steps=max(checkpoint.numbered(tmp_path / "run")) + 1)


LEAVING = """
import pathlib, torch
from tenuto.runtime.distributed import joined

with joined(torch.device("cpu")):
    torch.optim.AdamW([torch.ones(1)])
threads = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
print("left", [name for name in threads if "gloo" in name], flush=True)
"""


def test_no_gloo_thread_is_left_to_abort_the_process_at_exit(tmp_path):
    (script := tmp_path / "script.py").write_text(LEAVING, encoding="utf-8")
    assert python(*TORCHRUN, script).count("[]") == 2


SCRIPT = """
import sys, torch, tenuto
from tenuto.speedups.gan import FastGAN

torch.randn_like = torch.zeros_like  # the draws follow the rank
torch.nn.Dropout.forward = lambda _, x: x
call = FastGAN.__call__

def overflowing(gan, batch, step, rate):
    if step == 2 and gan.ranks.rank == gan.ranks.world_size - 1:
        batch[0].audio.fill_(torch.nan)
    return call(gan, batch, step, rate)

FastGAN.__call__ = overflowing
tenuto.train(*sys.argv[1:], steps=4, device="cpu", overrides=["train.log_every=1"])
"""


def test_a_voice_on_two_ranks_follows_one_process_and_skips_an_overflow_together(voices, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT, encoding="utf-8")
    python(*TORCHRUN, script, TINY_VOICE, voices, tmp_path / "two")
    python(script, TINY_VOICE, voices, tmp_path / "one")
    assert [line["skipped"] for line in read_metrics(tmp_path / "two") if "skipped" in line] == [0, 0, 1, 0]
    alone = {key: value for key, value in curves(tmp_path / "one").items() if key[0] != 3}
    assert {key: curves(tmp_path / "two")[key] for key in alone} == pytest.approx(alone, rel=5e-3)
    weights = stored(tmp_path / "two/checkpoints/final.pt")["state"]["generator"].values()
    assert all(torch.isfinite(weight).all() for weight in weights)


@pytest.mark.parametrize("recipe", [TINY, TINY_VOICE])
@pytest.mark.parametrize("count", [2, 3, 7])
def test_ranks_take_disjoint_and_even_shares_of_the_same_batches(voices, recipe, count):
    config = load_recipe(recipe, ["train.batch_size=7"])

    def batches(ranks):
        return [
            batch.paths
            for batch in islice(load_data(config, [voices], None, None, ranks=ranks).loader.batches(0, 0, 0), 5)
        ]

    shares = [batches(Ranks(index, count)) for index in range(count)]
    for whole, *parts in zip(batches(Ranks()), *shares, strict=True):
        assert parts == [whole[index::count] for index in range(count)]


def test_more_ranks_than_clips_in_a_batch_are_refused(corpus):
    with pytest.raises(TenutoError, match="too few clips for 5 ranks"):
        load_data(load_recipe(TINY), [corpus], None, None, ranks=Ranks(0, 5))
