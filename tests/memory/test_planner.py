"""The estimate equals a real step, a plan fits its budget, and memory that runs out costs nothing."""

import json
import re
from itertools import islice

import pytest
import torch

from helpers import (
    CPU,
    GENERATORS,
    SPECTRAL,
    TINY,
    TINY_VOICE,
    VOCABULARY,
    assert_identical,
    crops,
    distance,
    gradients_of,
    speech,
    stored,
    tiny,
    train,
    write_voices,
)
from tenuto.cli import main
from tenuto.config.recipes import load_recipe
from tenuto.data.audio import write_pieces
from tenuto.data.batches.shape import Shape
from tenuto.data.synthetic import babble
from tenuto.gan.plan import Plan
from tenuto.memory import budget
from tenuto.memory.estimate import estimate_memory
from tenuto.memory.planner import WINDOWS, WORKER, Planner
from tenuto.memory.usage import LiveTensors
from tenuto.models.discriminators.base import Discriminator
from tenuto.models.hifigan import HiFiGAN
from tenuto.models.vits import alignment, model
from tenuto.runtime import units
from tenuto.runtime.messages import RunError, TenutoError
from tenuto.runtime.units import GIB, MIB
from tenuto.training import monitor
from tenuto.training.dataset import load_data
from tenuto.training.stages import StageFollower


def real_peak(config, vocabulary, make_batch, plan):
    with LiveTensors() as tensors:
        gan = config.build_step(CPU, vocabulary)
        gan.plan = plan
        for step in range(2):
            gan(make_batch(), step, 1e-4)
    return tensors.peak


@pytest.mark.parametrize(
    ("options", "plan"),
    [
        ([], Plan()),
        (SPECTRAL, Plan(3)),
        ([*GENERATORS["bigvgan"], "train.precision=bf16"], Plan(None, None, True)),
        (GENERATORS["vocos with prior"], Plan(3, None, True)),
        (GENERATORS["apnet centered"], Plan()),
        (GENERATORS["rndvoc centered"], Plan(2, None, True)),
    ],
)
def test_a_vocoders_estimate_is_the_real_peak(options, plan):
    config = tiny(*options, "data.segment=4096")
    estimate = estimate_memory(config, None, config.train.precision == "bf16")
    live, _ = estimate.step(Shape(plan.rows or 6, 0, 0), not plan.rows, plan.checkpointing)
    assert live + estimate.moments == pytest.approx(real_peak(config, None, lambda: crops(6, 4096), plan), rel=0.03)


@pytest.mark.parametrize(("frames", "tokens", "plan"), [(900, 40, Plan()), (500, 400, Plan(2, None, True))])
def test_a_voices_estimate_follows_frames_and_tokens(frames, tokens, plan):
    config = load_recipe(TINY_VOICE, ["model.channels=32"])
    estimate = estimate_memory(config, VOCABULARY, False)
    live, _ = estimate.step(Shape(plan.rows or 4, frames + 2, tokens), not plan.rows, plan.checkpointing)
    real = real_peak(config, VOCABULARY, lambda: [speech([frames] * 4, [tokens] * 4)], plan)
    assert live + estimate.moments == pytest.approx(real, rel=0.05)


def test_less_memory_gives_smaller_plans_and_then_names_the_smallest_budget():
    planner = Planner(tiny("data.segment=65536", "train.batch_size=32"), None, [Shape(32, 0, 0)], False)
    whole = planner.peak(Plan())
    plans = {share: planner.choose(share * whole) for share in (1, 0.4, 0.1)}
    assert plans[1] == Plan()
    assert plans[0.1].rows < plans[0.4].rows < 32
    assert all(0.6 * share * whole < planner.peak(plan) <= share * whole for share, plan in plans.items())
    with pytest.raises(TenutoError, match="the smallest that fits") as refusal:
        planner.choose(MIB)
    assert planner.choose(units.size(re.search(r"--memory (\S+GiB)", str(refusal.value))[1]))


def test_only_a_voices_long_clips_go_few_at_a_time():
    shapes = [Shape(16, 4000, 300), Shape(16, 100, 30)]
    planner = Planner(load_recipe(TINY_VOICE, ["train.batch_size=16"]), VOCABULARY, shapes, False)
    plan = planner.choose(planner.peak(Plan()) / 5)
    assert plan.micro_batch_shape(shapes[0]).rows < 8
    assert plan.micro_batch_shape(shapes[1]).rows == 16


def test_a_voices_plan_has_the_highest_limit_on_frames_that_fits_and_is_found_in_few_tries(monkeypatch):
    shapes = [Shape(64, 4000 // (index + 1), 100) for index in range(16)]
    config = load_recipe(TINY_VOICE, ["train.batch_size=64", "train.checkpointing=false"])
    planner, peak, tries = Planner(config, VOCABULARY, shapes, False), Planner.peak, []
    limit = planner.peak(Plan()) / 6
    monkeypatch.setattr(Planner, "peak", lambda planner, plan: tries.append(plan) or peak(planner, plan))
    plan = planner.choose(limit)
    assert len(tries) < 200
    sizes = [shape._replace(rows=rows).size for shape in shapes for rows in range(1, 65)]
    higher = min(size for size in sizes if size > plan.frames)
    assert planner.peak(plan) <= limit < planner.peak(Plan(plan.rows, higher, window=WINDOWS[-1]))


def test_the_planner_counts_the_workers_and_every_copy_of_a_batch(tmp_path, capsys):
    """One clip of 12 s is among 40 short ones, so the longest batch is far smaller than 16 such clips."""
    write_voices(tmp_path, clips=40, speakers=["anna"], seconds=(0.5, 0.6))
    write_pieces(tmp_path / "wavs/7.wav", [babble(0, 12, 8000)], 8000)
    config = load_recipe(TINY_VOICE, ["train.batch_size=16"])
    data = load_data(config, [tmp_path], None, None)
    epoch = islice(data.loader.batches(0, 0, 0), data.loader.steps_per_epoch)
    assert data.batch_bytes == max(sum(group.audio.nbytes for group in batch.arrays) for batch in epoch)
    assert data.batch_bytes < 4 * 4 * 12 * 8000

    arguments = ["--data", str(tmp_path), "--batch-size", "16", "--device", "cpu", "--json"]
    capsys.readouterr()
    assert main(["plan", str(TINY_VOICE), "data.workers=2", *arguments]) == 0
    parts = json.loads(capsys.readouterr().out)["parts_mib"]
    assert parts["loader workers"] * MIB == 2 * (WORKER + 3 * data.batch_bytes)
    assert parts["next batches"] * MIB == 4 * data.batch_bytes


def test_the_users_own_limits_hold():
    config = tiny("train.micro_batch=3", "train.checkpointing=true")
    plan = Planner(config, None, [Shape(4, 0, 0)], False).choose(GIB)
    assert plan.rows <= 3
    assert plan.checkpointing


def test_a_budget_that_cannot_be_met_leaves_no_trace(corpus, tmp_path):
    with pytest.raises(TenutoError, match="the smallest that fits is --memory"):
        train(corpus, tmp_path / "run", memory="100MB")
    assert not (tmp_path / "run").exists()


def test_a_plan_is_kept_on_resume_until_the_budget_changes(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(Planner, "peak", lambda _, plan: (plan.rows or 4) * 4 * GIB)

    def rows(free, steps, **options):
        monkeypatch.setattr(budget, "free", lambda _: free * GIB)
        return stored(train(corpus, tmp_path / "run", steps=steps, **options))["progress"]["plan"]["rows"]

    assert [rows(9, 1), rows(99, 2), rows(5, 3), rows(99, 4, memory="16 GiB")] == [2, 2, 1, None]


@pytest.mark.parametrize("moment", ["generating", "teaching", "judging"])
def test_a_step_that_runs_out_of_memory_is_taken_again_with_the_same_update(monkeypatch, capsys, moment):
    expected = gradients_of(tiny().build_step(CPU), crops())
    owner = HiFiGAN if moment == "generating" else Discriminator
    forward, gan = owner.forward, tiny().build_step(CPU)

    def crowded(network, x):
        learning = gan.discriminators.mpd0.output.bias.requires_grad
        if (
            network in (gan.task.generator, gan.discriminators.msd1)
            and len(x) > 2
            and learning == (moment != "judging")
        ):
            raise torch.OutOfMemoryError
        return forward(network, x)

    monkeypatch.setattr(owner, "forward", crowded)
    ours = gradients_of(gan, crops())
    assert max(distance(*pair) for pair in zip(ours, expected, strict=True)) < 1e-4
    assert "memory ran out in step 1, which is taken again with at most 2 clips" in capsys.readouterr().err


def test_when_no_plan_is_lean_enough_the_run_saves_and_stops(corpus, tmp_path, monkeypatch):
    forward = Discriminator.forward

    def full(discriminator, wave):
        return torch.empty(2**60, dtype=torch.int8) if (tmp_path / "run").exists() else forward(discriminator, wave)

    monkeypatch.setattr(Discriminator, "forward", full)
    with pytest.raises(RunError, match="even for one clip"):
        train(corpus, tmp_path / "run", "train.reconstruction_steps=3")
    assert (tmp_path / "run/checkpoints/step_00000003.pt").exists()


def test_half_a_step_is_never_saved(corpus, tmp_path, monkeypatch):
    saved = train(corpus, tmp_path / "run", steps=2).with_name("step_00000002.pt")
    before, forward, dry_run = stored(saved)["state"], Discriminator.forward, StageFollower.dry_run

    def full_in_the_generators_update(discriminator, wave):
        if wave.requires_grad:
            raise torch.OutOfMemoryError
        return forward(discriminator, wave)

    def fill_memory_afterwards(*arguments):
        dry_run(*arguments)
        monkeypatch.setattr(Discriminator, "forward", full_in_the_generators_update)

    monkeypatch.setattr(StageFollower, "dry_run", fill_memory_afterwards)
    with pytest.raises(RunError, match="even for one clip"):
        train(corpus, tmp_path / "run", steps=3)
    assert_identical(stored(saved)["state"], before)


def test_the_estimate_counts_the_alignment_search(monkeypatch):
    """With these small networks, the search takes more memory than anything else."""
    config, (frames, tokens) = load_recipe(TINY_VOICE), (3000, 150)
    estimate = estimate_memory(config, VOCABULARY, False)
    expected = sum(estimate.step(Shape(2, frames + 2, tokens), True, True)) + estimate.moments
    monkeypatch.setattr(model, "search", alignment.best_paths)  # so that its own tensors are counted
    real = real_peak(config, VOCABULARY, lambda: [speech([frames] * 2, [tokens] * 2)], Plan(None, None, True))
    assert expected == pytest.approx(real, rel=0.1)


@pytest.mark.parametrize("growth", [0, 100])
def test_memory_is_reported_by_epoch_and_growth_is_a_warning(corpus, tmp_path, monkeypatch, capsys, growth):
    readings = iter(range(99))
    monkeypatch.setattr(monitor, "held", lambda _: (1000 + growth * next(readings)) * MIB)
    monkeypatch.setattr(monitor, "REPORT_SECONDS", 0)
    train(corpus, tmp_path / "run", "train.validate_every=99", batch_size=10, steps=10)
    printed = capsys.readouterr()
    assert len(re.findall(r"epoch \d+  memory", printed.out)) == 10
    assert ("memory has grown" in printed.err) == bool(growth)


def test_plan_needs_no_card(capsys):
    assert main(["plan", str(TINY), "--device", "cuda", "--memory", "1gb", "--batch-size", "9999", "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert (answer["batch_size"], answer["budget_mib"]) == (9999, 1024)
    assert answer["plan"]["rows"] < 9999
    assert 512 < answer["peak_mib"] == pytest.approx(sum(answer["parts_mib"].values()))
    assert answer["peak_mib"] <= 1024


@pytest.mark.parametrize("text", ["16GB", "16gb", "16 GiB", " 16g ", "16,0 GB", "16384MB", "16,384 MiB", 16 * GIB])
def test_memory_as_people_write_it(text):
    assert units.size(text) == 16 * GIB


@pytest.mark.parametrize("text", ["16", "GB", "-1GB", "0GB", "lots", ""])
def test_memory_without_a_meaning_is_refused(text):
    with pytest.raises(TenutoError, match="as in 16GB"):
        units.size(text)
