"""A resumed run is the same run: it keeps what the command leaves out, and applies what the user has changed."""

import shutil
from pathlib import Path

import pytest
import torch

import tenuto
from helpers import ROOT, TINY, assert_identical, stored, train
from tenuto.config import recipes
from tenuto.config.recipes import load_recipe
from tenuto.configs import BUILT_IN
from tenuto.data.synthetic import write_corpus
from tenuto.runtime.messages import TenutoError
from tenuto.training import trainer
from tenuto.training.validation import Validator


def names(run):
    return sorted(path.stem.removeprefix("step_0000000") for path in (run / "checkpoints").iterdir())


def resumed(recipe, corpus, run, *overrides, **options):
    return stored(tenuto.train(recipe, corpus, run, overrides=overrides, device="cpu", **options))


def test_overrides_and_options_that_are_left_out_are_kept(corpus, tmp_path):
    write_corpus(tmp_path / "held", 2, 0.3, 8000)
    overrides = "train.save_every=1", "train.keep_checkpoints=100", "optimizer.learning_rate=1e-3"
    options = {"validation": tmp_path / "held", "memory": "8GB", "batch_size": 3}
    whole = stored(train(corpus, tmp_path / "whole", *overrides, **options))
    train(corpus, tmp_path / "run", *overrides, **options, steps=4)
    parts = stored(train(corpus, tmp_path / "run"))
    assert names(tmp_path / "run") == [*"0123456", "best", "final"]
    assert (parts["config"], parts["progress"]) == (whole["config"], whole["progress"])
    assert_identical(parts["state"], whole["state"])

    shutil.rmtree(tmp_path / "held")
    with pytest.raises(TenutoError, match="held, which is gone"):
        train(corpus, tmp_path / "run", steps=7)


def test_a_run_that_did_not_record_its_validation_asks_for_it(corpus, tmp_path):
    write_corpus(tmp_path / "held", 2, 0.3, 8000)
    train(corpus, tmp_path / "run", steps=1, validation=tmp_path / "held")
    for path in (tmp_path / "run/checkpoints").glob("*.pt"):
        content = stored(path)
        content["progress"].pop("validation", None)  # final.pt is a link to a step's file
        torch.save(content, path)
    with pytest.raises(TenutoError, match="began with --validation"):
        train(corpus, tmp_path / "run", steps=2)


def test_an_unfinished_run_keeps_its_steps(corpus, tmp_path):
    train(corpus, tmp_path / "run", "train.keep_checkpoints=9", steps=9)
    for name in ("final.pt", "best.pt", "step_00000009.pt"):
        (tmp_path / "run/checkpoints" / name).unlink()
    assert stored(train(corpus, tmp_path / "run"))["progress"]["step"] == 9


def test_edits_of_the_recipe_and_of_the_runs_config_are_applied(corpus, tmp_path):
    mine, run = tmp_path / "mine.yaml", tmp_path / "run"
    mine.write_text(f"base: {TINY}\ntrain: {{keep_checkpoints: 1, log_every: 3}}\n", encoding="utf-8")
    resumed(mine, corpus, run, "train.keep_checkpoints=7", steps=1)
    resumed(run / "config.yaml", corpus, run, steps=2)
    mine.write_text(f"base: {TINY}\ntrain: {{keep_checkpoints: 1, log_every: 5}}\n", encoding="utf-8")
    text = (run / "config.yaml").read_text(encoding="utf-8")
    (run / "config.yaml").write_text(text.replace("save_every: 4", "save_every: 9"), encoding="utf-8")
    settings = resumed(mine, corpus, run, steps=3)["config"]["train"]
    assert (settings["keep_checkpoints"], settings["log_every"], settings["save_every"]) == (7, 5, 9)

    mine.write_text(f"base: {TINY}\ndiscriminators: {{log_stft: {{windows: [64]}}}}\n", encoding="utf-8")
    with pytest.raises(TenutoError, match=r"other networks.*log_stft"):
        resumed(mine, corpus, run, steps=4)
    with pytest.raises(TenutoError, match="holds a run of hifigan_v1, and this recipe is hifigan_v2"):
        resumed("hifigan_v2", corpus, run, steps=4)


def test_a_run_keeps_its_settings_when_its_built_in_recipe_changes(corpus, tmp_path, monkeypatch):
    train(corpus, tmp_path / "run", steps=1)
    changed = BUILT_IN["hifigan_v1"].read_text(encoding="utf-8").replace("weight_decay: 0.01", "weight_decay: 0.5")
    (tmp_path / "hifigan_v1.yaml").write_text(changed, encoding="utf-8")
    monkeypatch.setitem(recipes.BUILT_IN, "hifigan_v1", tmp_path / "hifigan_v1.yaml")
    assert load_recipe(TINY).optimizer.weight_decay == 0.5
    assert stored(train(corpus, tmp_path / "run", steps=2))["config"]["optimizer"]["weight_decay"] == 0.01


def test_a_released_run_resumes_by_the_name_of_its_recipe_with_its_own_schedule(tmp_path):
    run = shutil.copytree(ROOT / "tests/released/vocoder_quick_v4", tmp_path / "run")
    write_corpus(tmp_path / "clips", 5, 0.5, 8000)
    config = resumed("vocoder_quick", tmp_path / "clips", run, steps=5)["config"]
    assert (config["audio"]["hop"], config["optimizer"]["decay_floor"]) == (32, 0)


@pytest.mark.parametrize(("errors", "best"), [([0.1, 0.3, 0.2], 4), ([0.3, 0.3, 0.2], 6)])
def test_best_pt_is_scored_on_new_validation_clips_before_it_is_replaced(corpus, tmp_path, monkeypatch, errors, best):
    write_corpus(tmp_path / "held", 2, 0.3, 8000)
    train(corpus, run := tmp_path / "run", steps=4)
    old, scored = stored(run / "checkpoints/best.pt")["state"]["generator"], []
    monkeypatch.setattr(Validator, "__call__", lambda *_: {"val/mel": 9.0})
    fifth = stored(train(corpus, run, steps=5))["state"]["generator"]

    def validate(validator, *_):
        scored.append({name: weight.clone() for name, weight in validator.model.state_dict().items()})
        return {"val/mel": errors[len(scored) - 1]}

    monkeypatch.setattr(Validator, "__call__", validate)
    train(corpus, run, validation=tmp_path / "held", steps=6)
    assert_identical(scored[:2], [old, fifth])
    assert stored(run / "checkpoints/best.pt")["progress"]["step"] == best


def test_a_best_pt_that_cannot_be_replaced_is_not_credited_with_the_new_score(corpus, tmp_path, monkeypatch):
    train(corpus, run := tmp_path / "run", steps=1)
    replace = Path.replace

    def in_use(path, target):
        if Path(target).name == "best.pt":
            raise PermissionError(13, "The file is being used by another process", str(target))
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", in_use)
        assert stored(train(corpus, run, steps=4))["progress"]["best"] is None
    train(corpus, run, "optimizer.learning_rate=1e-9", steps=5)
    assert stored(run / "checkpoints/best.pt")["progress"]["step"] == 5


def test_saving_by_time_leaves_the_other_checkpoints_alone(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "SAVE_SECONDS", 0)
    seen, save = [], trainer.Trainer._save

    def save_and_look(self, *arguments, **options):
        path = save(self, *arguments, **options)
        seen.append("".join(name for name in names(tmp_path / "run") if name.isdigit()))
        return path

    monkeypatch.setattr(trainer.Trainer, "_save", save_and_look)
    train(
        corpus, tmp_path / "run", "train.save_every=3", "train.validate_every=99", "train.keep_checkpoints=2", steps=7
    )
    assert seen == ["0", "01", "02", "03", "034", "035", "36", "67"]


@pytest.mark.parametrize("recipe", BUILT_IN)
def test_no_recipes_learning_rate_depends_on_the_corpus_or_vanishes(recipe):
    config = load_recipe(recipe)
    optimizer = config.optimizer
    assert optimizer.lr_at(100_000, epoch=0) == optimizer.lr_at(100_000, epoch=10_000)
    last = config.train.steps // 2 if optimizer.cosine_steps else max(config.train.steps, 10**6)
    assert optimizer.lr_at(last, 0) > 0.04 * optimizer.learning_rate
