"""`export --flag_classes`: the threshold on simulated scores, and `flagged` in real exports."""

import csv
import shutil

import numpy as np
import pytest
import scipy.special
import scipy.stats

from hparams import make_config, overrides
from tests.conftest import raises, tputrain
from tputrain.serving import runtimes
from training.evaluation import flagging
from training.probe import out_of_fold
from training.run import history

SEPARATION = 1.7  # Between the mean logits of positives and negatives, whose deviation is 1.
STEP = 200  # Of `trained`, which then still makes mistakes.


def simulated(random, num_groups, group_size, correlation):
    """Half of the groups are positives. `correlation` is between the images of one group."""
    groups = np.repeat(np.arange(2 * num_groups), group_size)
    is_positive = groups < num_groups
    logits = np.sqrt(correlation) * random.normal(size=2 * num_groups)[groups]
    logits += np.sqrt(1 - correlation) * random.normal(size=len(groups)) + SEPARATION * is_positive
    return flagging.Sample(np.float32(scipy.special.expit(logits)), is_positive, groups)


@pytest.mark.parametrize(("group_size", "correlation"), [(1, 0), (6, 0.9)])
def test_new_images_reach_the_target_on_average(group_size, correlation):
    random = np.random.default_rng(0)
    samples = [simulated(random, 20, group_size, correlation) for _ in range(1000)]

    def mean_true_recall(thresholds):
        return scipy.stats.norm.sf(scipy.special.logit(thresholds) - SEPARATION).mean()

    assert 0.9 <= mean_true_recall([flagging.threshold(sample, 0.9) for sample in samples]) < 0.94
    just_meeting_it = [np.quantile(sample.scores[sample.is_positive], 0.1) for sample in samples]
    assert mean_true_recall(just_meeting_it) < 0.885


@pytest.mark.parametrize(("group_size", "correlation"), [(1, 0), (6, 0.6)])
def test_the_intervals_cover_a_test_on_as_many_new_images(group_size, correlation):
    random = np.random.default_rng(0)
    covered = []
    errors = []
    for _ in range(150):
        fit = flagging.fit(simulated(random, 30, group_size, correlation), 0.9)
        new = simulated(random, 30, group_size, correlation)
        is_flagged = new.scores >= fit.threshold
        rates = np.array([is_flagged[new.is_positive].mean(), is_flagged[~new.is_positive].mean()])
        low, high = np.transpose([fit.recall_interval, fit.false_alarm_interval])
        covered.append((low <= rates) & (rates <= high))
        errors.append(rates - [fit.recall, fit.false_alarm_rate])
    assert np.mean(covered, axis=0).min() >= 0.93
    assert np.mean(covered, axis=0).mean() < 0.99
    assert np.mean(errors, axis=0) == pytest.approx([0, 0], abs=0.025)


def test_no_positive_is_given_up_where_that_saves_no_false_alarm():
    scores = np.float32([*np.linspace(0.9, 1, 100), *np.linspace(0, 0.1, 100)])
    fit = flagging.fit(flagging.Sample(scores, scores > 0.5, np.arange(200)), 0.9)
    assert 0.4 < fit.threshold < 0.6 and (fit.recall, fit.false_alarm_rate) == (1, 0)


def test_the_images_of_a_group_count_once():
    def count(groups):
        ones = np.ones(len(groups))
        return flagging.num_independent_positives(flagging.Sample(ones, ones > 0, np.array(groups)))

    assert [count(range(12)), count([0, 1, 2] * 4), count([0] * 100 + [1, 2])] == [12, 3, 1]
    assert [flagging.num_positives_needed(target) for target in (0.9, 0.95, 0.99)] == [10, 20, 100]


def test_classes_are_named_with_commas_or_one_by_one():
    names = {"data.class_names": ("a", "b", "a,b", "c")}
    config = overrides.apply(make_config("toy", "data.num_classes=4"), names)
    assert flagging.class_mask(config, ["b, c"]).tolist() == [0, 1, 0, 1]
    assert flagging.class_mask(config, ["a,b", "c"]).tolist() == [0, 0, 1, 1]
    with raises("unknown_name"):
        flagging.class_mask(config, ["a,d"])
    with raises("all_classes_flagged"):
        flagging.class_mask(config, ["a,b", "b,a,c"])


def export(run, folder, **flags):
    flags = {"flag_classes": "circle,cross", "target_recall": 0.9, "export_format": "onnx"} | flags
    return tputrain("export", model_dir=run, export_dir=folder, engine="strategy", **flags)


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param({"export_format": "tflite", "calibrate": True}, marks=pytest.mark.both_stacks),
        pytest.param({"export_format": "saved_model"}, marks=pytest.mark.slow),
        pytest.param({"export_format": "keras", "tta": True}, marks=pytest.mark.slow),
        pytest.param({"export_format": "onnx", "quantize": "int8"}, marks=pytest.mark.slow),
        pytest.param({"export_format": "tflite", "quantize": "int8"}, marks=pytest.mark.slow),
    ],
    ids=lambda flags: "-".join(map(str, flags.values())),
)
def test_the_threshold_is_that_of_the_exports_own_probabilities(trained, shapes, tmp_path, flags):
    exported = export(trained, tmp_path / "export", checkpoint=STEP, **flags).json
    fit = exported["flagging"]
    assert (fit["num_positives"], fit["num_negatives"], fit["num_out_of_fold"]) == (51, 52, 0)

    files = sorted(shapes.glob("images/validation/*/*.png"))
    runtime = runtimes.open_version(exported["export_path"])
    outputs = runtime.run([file.read_bytes() for file in files])
    columns = np.isin(runtime.description["class_names"], ["circle", "cross"])
    scores = outputs["probabilities"][:, columns].sum(axis=1)
    is_positive = np.array([file.parent.name in ("circle", "cross") for file in files])
    # Of 51 positives and one more that is missed, 5 may be missed. So the fifth lowest is caught.
    lowest_caught = np.sort(scores[is_positive])[4]
    highest_passed = scores[~is_positive & (scores < lowest_caught)].max()
    assert fit["threshold"] == pytest.approx((lowest_caught + highest_passed) / 2, abs=1e-4)
    assert runtime.description["flag_threshold"] == fit["threshold"]
    assert outputs["flagged"].dtype == bool
    assert outputs["flagged"].tolist() == (scores >= fit["threshold"]).tolist()

    table = tmp_path / "answers.csv"
    predicted = tputrain("predict", *files, export_dir=tmp_path / "export", csv=table).json
    assert [row["flagged"] for row in predicted["predictions"]] == outputs["flagged"].tolist()
    with open(table, encoding="utf-8-sig", newline="") as file:
        cells = [row["flagged"].lower() == "true" for row in csv.DictReader(file)]
    assert cells == outputs["flagged"].tolist()

    scored = tputrain("eval", export_dir=tmp_path / "export", data_dir=shapes / "data").json
    assert scored["flagged"]["num_caught"] == outputs["flagged"][is_positive].sum()
    assert scored["flagged"]["false_alarm_rate"] == outputs["flagged"][~is_positive].mean()


def test_eval_knows_the_flagged_classes_by_their_new_names(trained, tmp_path):
    names = tmp_path / "names.json"
    names.write_text('["round", "plus", "box", "wedge"]')
    folder = tmp_path / "export"
    assert export(trained, folder, class_names=names, flag_classes="round,plus").json
    flagged = tputrain("eval", export_dir=folder, model_dir=trained).json["flagged"]
    assert (flagged["num_positives"], flagged["num_negatives"]) == (51, 52)
    assert flagged["recall"] >= 0.9


def test_too_few_images_are_refused_with_the_number_needed(trained, tmp_path):
    outcome = export(trained, tmp_path, target_recall=0.99)
    assert outcome.error_code == "too_few_images_for_recall"
    assert "needs 100 images" in outcome.error and "Add 49 more" in outcome.error
    assert "--target_recall=0.98 at most" in outcome.error
    assert not list(tmp_path.iterdir())
    on_training_images = export(trained, tmp_path, split="train")
    assert on_training_images.error_code == "too_few_images_for_recall"
    assert "there are 0." in on_training_images.error


@pytest.mark.parametrize(
    ("flags", "code"),
    [({"target_recall": 95}, "bad_flag_value"), ({"flag_classes": ""}, "missing_flag")],
)
def test_a_target_must_be_a_share_of_some_classes(trained, tmp_path, flags, code):
    assert export(trained, tmp_path, **flags).error_code == code


@pytest.fixture(scope="module")
def bare_weights(trained, tmp_path_factory):
    """A run that, like published weights, has no record of training on these images."""
    folder = shutil.copytree(trained, tmp_path_factory.mktemp("weights") / "run")
    history.write(str(folder), history.History())
    return folder


@pytest.mark.slow
def test_a_probes_training_images_serve_only_where_they_are_like_the_export(
    shapes, bare_weights, tmp_path
):
    run = tmp_path / "run"
    flags = {"init_from": bare_weights, "dataset_cfg": "probe", "engine": "strategy"}
    assert tputrain("train", data_dir=shapes / "data", model_dir=run, **flags).json
    exported = export(run, tmp_path / "export", calibrate=True).json
    fit = exported["flagging"]
    assert (fit["num_positives"], fit["num_negatives"], fit["num_out_of_fold"]) == (131, 132, 160)

    files = sorted(shapes.glob("images/validation/*/*.png"))
    runtime = runtimes.open_version(exported["export_path"])
    class_names = runtime.description["class_names"]
    held_out = out_of_fold.read(str(run))
    probabilities = np.concatenate(
        [
            runtime.run([file.read_bytes() for file in files])["probabilities"],
            scipy.special.softmax(held_out.logits / exported["fitted"]["temperature"], axis=1),
        ]
    )
    labels = [class_names.index(file.parent.name) for file in files] + [*held_out.labels[:, 0]]
    columns = np.isin(class_names, ["circle", "cross"])
    sample = flagging.Sample(probabilities[:, columns].sum(1), columns[labels], np.arange(263))
    assert fit["threshold"] == pytest.approx(flagging.threshold(sample, 0.9), abs=1e-4)

    for unlike in [{"tta": True}, {"quantize": "int8", "max_loss": 100}, {"image_size": 32}]:
        assert export(run, tmp_path / "export", **unlike).json["flagging"]["num_out_of_fold"] == 0


@pytest.mark.slow
def test_a_probe_needs_no_validation_split_until_its_labels_change(shapes, bare_weights, tmp_path):
    data, run = tmp_path / "data", tmp_path / "run"
    images = shutil.copytree(shapes / "images/train", tmp_path / "images/train").parent
    shutil.copytree(shapes / "images/validation", images / "test")
    assert tputrain("convert", input=images, data_dir=data).json["splits"].keys() == {
        "train",
        "test",
    }
    flags = {"init_from": bare_weights, "dataset_cfg": "probe", "engine": "strategy"}
    assert tputrain("train", data_dir=data, model_dir=run, **flags).json
    exported = export(run, tmp_path / "export").json
    assert exported["flagging"]["num_positives"] == 80 and "fitted" not in exported

    (images / "train/square/0000.png").rename(images / "train/circle/corrected.png")
    assert tputrain("convert", input=images, data_dir=data, extend=True).json
    assert export(run, tmp_path / "export").refusal == "fitting_on_test_split"
    assert tputrain("train", data_dir=data, model_dir=run, **flags).json
    assert export(run, tmp_path / "export").json["flagging"]["num_positives"] == 81


@pytest.mark.slow
def test_a_backbone_that_saw_the_folds_gives_no_held_out_images(shapes, trained, tmp_path):
    run = tmp_path / "run"
    flags = {"init_from": trained, "dataset_cfg": "probe", "engine": "strategy"}
    assert tputrain("train", data_dir=shapes / "data", model_dir=run, **flags).json
    assert export(run, tmp_path / "export").json["flagging"]["num_out_of_fold"] == 0
