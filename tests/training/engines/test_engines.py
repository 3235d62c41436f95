"""`train` and `eval`, on every engine."""

import itertools
import json
import os
import shutil

import keras
import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from hparams import Config, overrides
from input_pipeline import datasets
from input_pipeline.preprocessing import for_evaluation
from tests import shards
from tests.conftest import HAS_ESTIMATOR, finish, tputrain
from tests.runs import (
    BUSY,
    BUSY_BUT_QUICK,
    assert_same,
    checkpoint,
    events,
    quick_on_strategy,
    start_training,
    train,
)
from training.engines import loops
from training.evaluation import average_precision
from training.run.folder import Run


def test_a_run_learns_and_keeps_its_records(trained):
    rows = json.loads((trained / "metrics.json").read_text())
    assert rows["training"][-1]["loss"] < rows["training"][0]["loss"] - 0.2
    assert [row["step"] for row in rows["evaluations"]] == [200, 400]
    assert rows["evaluations"][-1]["acc_top1"] > 0.5
    best = max(rows["evaluations"], key=lambda row: (row["acc_top1"], row["step"]))
    assert checkpoint(trained / "archive")["global_step"] == best["step"]
    assert events(trained / "eval")["eval/acc_top1"] == [200, 400]


@pytest.mark.estimator
@pytest.mark.parametrize(
    "base",
    [BUSY_BUT_QUICK, pytest.param(BUSY, marks=pytest.mark.slow)],
    ids=["plain", "RandAugment"],
)
def test_both_engines_make_the_same_updates(shapes, tmp_path, base):
    hparams = f"{base},train.lr_warmup_epoch=0,runtime.save_checkpoints_steps=1,train.max_steps=3"
    hparams += ",runtime.iterations_per_loop=1,runtime.log_step_count_steps=1"
    folders = [tmp_path / engine for engine in ("estimator", "strategy")]
    for folder in folders:
        assert train(shapes, folder, hparams, engine=folder.name).json["engine"] == folder.name
        assert events(folder)["loss/xent"] == [1, 2, 3]
    start_values = checkpoint(folders[0], 0)
    assert not any(np.array_equal(start_values[k], v) for k, v in checkpoint(folders[0], 1).items())
    for step in range(4):
        assert_same(*(checkpoint(folder, step) for folder in folders))


@pytest.mark.parametrize("batch", [pytest.param(8, marks=pytest.mark.slow), 64])
@pytest.mark.both_stacks
def test_103_images_are_scored_as_103_with_one_accuracy(trained, engine, batch):
    flags = {"engine": engine, "hparam_str": f"eval.batch_size={batch}"}
    found = tputrain("eval", model_dir=trained, **flags).json
    expected = json.loads((trained / "metrics.json").read_text())["evaluations"][-1]
    assert (found["num_examples"], found["step"], found["weights"]) == (103, 400, "ema")
    assert [row["num_examples"] for row in found["per_class"]] == [26, 25, 26, 26]
    assert found["acc_top1"] == expected["acc_top1"]
    assert found["loss"] == pytest.approx(expected["loss"], abs=1e-5)


STAGES = "train.stages=2,data.ibase=17,eval.every_steps=0,runtime.log_step_count_steps=5"
SUMMARIES = "runtime.histogram_steps=10,runtime.profile_steps=10|15"


@pytest.mark.slow
@quick_on_strategy
def test_a_run_in_stages_writes_histograms_and_a_profile(shapes, tmp_path, engine):
    assert train(shapes, tmp_path, f"{STAGES},{SUMMARIES},data.augname=None", engine=engine).json
    tags = events(tmp_path)
    for tag in ("weights/conv2/kernel", "gradients/conv2/kernel", "kernels/conv1/kernel"):
        assert tags[tag] == [10, 20]
    assert list(tmp_path.glob("plugins/profile/*/*.xplane.pb"))


@pytest.mark.slow
def test_stages_resume_anywhere_and_summaries_change_no_update(shapes, tmp_path, engine):
    hparams = f"{STAGES},train.grad_accum_steps=2"
    assert train(shapes, tmp_path / "whole", f"{hparams},{SUMMARIES}", engine=engine).json
    for limit in (7, None):
        part = f"{hparams},train.max_steps={limit}"
        assert train(shapes, tmp_path / "parts", part, engine=engine).json
    assert_same(checkpoint(tmp_path / "whole", 20), checkpoint(tmp_path / "parts", 20))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["strategy", pytest.param("jax", marks=pytest.mark.jax)])
def test_pauses_keep_the_input_and_change_no_update(shapes, tmp_path, name, monkeypatch):
    starts = []

    def train_dataset(*arguments, start_step, made=datasets.train_dataset, **place):
        starts.append(start_step)
        return made(*arguments, start_step=start_step, **place)

    monkeypatch.setattr(datasets, "train_dataset", train_dataset)
    if name == "jax":
        monkeypatch.setattr("training.engines.jax_engine.train_dataset", train_dataset)
    hparams = f"{BUSY},data.cache=false,runtime.iterations_per_loop=2,train.max_steps=13"
    assert train(shapes, tmp_path / "paused", f"{hparams},eval.every_steps=3", engine=name).json
    assert set(starts) == {0}
    assert events(tmp_path / "paused/eval")["eval/acc_top1"] == [3, 6, 9, 12, 13]
    assert train(shapes, tmp_path / "whole", hparams, engine=name).json
    assert_same(checkpoint(tmp_path / "paused", 13), checkpoint(tmp_path / "whole", 13))


def test_the_input_is_kept_only_for_its_config_and_its_step():
    kept = loops.KeptIterator(lambda config, step: itertools.count(step))
    config, other = Config(), overrides.apply(Config(), {"train.isize": 64})
    for taken, step, is_kept in ((config, 1, True), (config, 5, False), (other, 1, False)):
        first = kept.take(config, 0)
        assert next(first) == 0
        kept.keep(first, config, 1)
        second = kept.take(taken, step)
        assert (second is first, next(second)) == (is_kept, step)


@pytest.mark.slow
def test_multi_label_scores_are_those_of_the_exports_probabilities(tmp_path, engine, monkeypatch):
    labels = [[0, 1], [2], [1, 2], [0]] * 5
    for split in ("train", "validation"):
        shards.write(tmp_path / f"data/{split}-0", shards.rows(labels))
    hparams = "data.mixup_alpha=0.2,eval.best_metric=mean_ap,eval.batch_size=8"
    hparams += ",runtime.iterations_per_loop=2"
    scores = train(tmp_path, tmp_path / "run", hparams, engine=engine).json["eval"]
    assert [row["num_examples"] for row in scores["per_class"]] == [10, 10, 10]
    assert (scores["num_examples"], scores["num_seen"], scores["without_seen"]) == (20, 20, None)

    flags = {"init_from": tmp_path / "run", "export_format": "keras"}
    assert tputrain("export", export_dir=tmp_path / "export", **flags).json
    served = keras.models.load_model(tmp_path / "export/1/model.keras")
    assert served.layers[-1].activation is keras.activations.sigmoid
    config = Run(str(tmp_path / "run")).read().config
    views = [for_evaluation(shards.picture(seed), config) for seed in range(20)]
    probabilities = np.asarray(served(np.array(views, np.float32)))
    hot = [[index in row for index in range(3)] for row in labels]
    micro, macro = (
        average_precision_score(hot, probabilities, average=a) for a in ("micro", "macro")
    )
    assert (scores["global_ap"], scores["mean_ap"]) == pytest.approx((micro, macro), abs=0.005)

    monkeypatch.setattr(average_precision, "MAX_KEPT_SCORES", 0)
    sketched = tputrain("eval", model_dir=tmp_path / "run", engine=engine).json
    assert (sketched["global_ap"], sketched["mean_ap"]) == (pytest.approx(micro, abs=0.005), None)


@pytest.mark.both_stacks
@pytest.mark.skipif(not os.environ.get("TPUTRAIN_OTHER_PYTHON"), reason="needs the other stack")
def test_the_other_stack_resumes_evaluates_and_exports(shapes, tmp_path):
    here, there, hparams = tmp_path / "here", tmp_path / "there", "train.ema_decay=0.9"
    assert train(shapes, here, f"{hparams},train.max_steps=15,eval.every_steps=0").json
    shutil.copytree(here, there)
    hparams += ",eval.every_steps=None"
    other = {"python": os.environ["TPUTRAIN_OTHER_PYTHON"], "export_dir": tmp_path / "export"}
    process = start_training(shapes, there, hparams, **other)
    ours, theirs = train(shapes, here, hparams).json, finish(process).json
    assert (ours["engine"] == "estimator") == HAS_ESTIMATOR != (theirs["engine"] == "estimator")
    assert_same(checkpoint(here, 20), checkpoint(there, 20), tolerance=1e-4)
    assert theirs["eval"]["loss"] == pytest.approx(ours["eval"]["loss"], abs=1e-4)
    assert (tmp_path / "export/1/saved_model.pb").exists()
