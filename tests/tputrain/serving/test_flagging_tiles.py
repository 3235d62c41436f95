"""The threshold of `flagged` on real defects. The backbone sees each photo once, for 20 splits."""

import csv

import numpy as np
import pytest
import scipy.special

from hparams.resolve import Choices
from tests.conftest import tputrain
from tests.test_accuracy import cached
from tpu_utils import checkpoints
from tpu_utils.runtime import Device
from training import device_settings, engines, initial, planning
from training.evaluation import flagging
from training.probe import attention, features, heads
from training.probe.cross_validation import CrossValidation

TARGET = 0.9


def extract(tiles, folder):
    """Returns a DINOv2 probe's config, and its features of all the photos, grouped by tile."""
    with open(tiles / "tiles.csv", newline="") as file:
        rows = [
            [row["file"], row["file"].split("/")[1], row["tile"]] for row in csv.DictReader(file)
        ]
    with open(folder / "labels.csv", "w", newline="") as file:
        csv.writer(file).writerows([["file", "label", "tile"], *rows])
    flags = {"labels": folder / "labels.csv", "group_column": "tile", "split": "100/0"}
    assert tputrain("convert", input=tiles, data_dir=folder / "data", **flags).json

    user = {
        "data.data_dir": str(folder / "data"),
        "train.ft_init_ckpt": cached("facebook/dinov2-small"),
        "data.whole_image": True,
    }
    device = Device("strategy")
    plan = planning.make(Choices("probe", user), device, download=False)
    config = device_settings.on_device(plan.config, device)
    prefix = checkpoints.prefix(str(folder), 0)
    checkpoints.save(prefix, initial.state(config, plan.weights).saved)
    engine = engines.for_device(device, plan.source)
    return config, features.extract(engine, device, config, plan.source, plan.source.train, prefix)


def split_by_tile(data, seed):
    """Holds out 30% of each class's tiles, and splits the rest 80/20. Returns three masks."""
    random = np.random.default_rng(seed)
    positions = np.zeros(len(data.groups))
    for label in np.unique(data.labels):
        has_label = data.labels[:, 0] == label
        tiles, tile_indexes = np.unique(data.groups[has_label], return_inverse=True)
        positions[has_label] = (random.permutation(len(tiles))[tile_indexes] + 0.5) / len(tiles)
    parts = np.digitize(positions, [0.56, 0.7])
    return parts == 0, parts == 1, parts == 2


def probe_logits(config, data, is_train):
    """Fits a probe. Returns out-of-fold logits for its images, and its own for the others."""
    train = features.Features(*(values[is_train] for values in vars(data).values()))
    examples = CrossValidation(train.multi_hot(config.model.num_classes), groups=train.groups)
    fit, _ = heads.fit(config, train, examples, [None], True, lambda: None)
    if isinstance(fit, attention.Fit):
        patches = data.patches.astype(np.float32)
        weights = scipy.special.softmax(patches @ fit.queries, axis=1)
        logits = (weights * (patches @ fit.values)).sum(axis=1) + fit.bias
    else:
        logits = data.values @ fit.kernel + fit.bias
    logits[is_train] = fit.validation.logits
    return logits


def one_split(config, data, seed):
    """Returns the held-out recall, whether it is covered, and false alarms: ours, and the best."""
    is_train, _, is_test = split_by_tile(data, seed)
    mask = flagging.class_mask(config, ["blowhole,break,crack,uneven"])
    scores = scipy.special.softmax(probe_logits(config, data, is_train), axis=1) @ mask
    sample = flagging.Sample(scores, flagging.has_flagged_class(data.labels, mask), data.groups)
    fit = flagging.fit(sample.subset(~is_test), TARGET)

    defects = scores[is_test & sample.is_positive]
    others = scores[is_test & ~sample.is_positive]
    recall = np.mean(defects >= fit.threshold)
    low, high = fit.recall_interval
    best = max(score for score in defects if np.mean(defects >= score) >= TARGET)
    return recall, low <= recall <= high, np.mean(others >= fit.threshold), np.mean(others >= best)


@pytest.mark.slow
def test_held_out_tiles_reach_the_target_recall(real_data, tmp_path):
    config, data = extract(real_data("tiles") / "tiles", tmp_path)
    results = np.array([one_split(config, data, seed) for seed in range(20)])
    recalls, is_covered, false_alarms, best_false_alarms = results.T
    assert recalls.mean() >= TARGET, results
    assert is_covered.sum() >= 17, results
    assert false_alarms.mean() <= best_false_alarms.mean() + 0.2, results
