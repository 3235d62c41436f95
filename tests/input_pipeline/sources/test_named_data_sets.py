"""The named data sets and their recipes, on small files in each one's real format."""

# ruff: noqa: F811
import functools
import io
import itertools
import math

import pytest
import tensorflow as tf

from hparams import recipes
from input_pipeline import records
from tests import shards
from tests.conftest import raises, tputrain
from tests.shards import offline, opened  # noqa: F401
from tputrain.data.inspection import inspect

pytestmark = pytest.mark.usefixtures("offline")

# TFDS's name, the classes, and the stored splits' sizes here.
TFDS = {
    "imagenettfds": ("imagenet2012", 1000, {"train": 100, "validation": 9, "test": 3}),
    "cifar10": ("cifar10", 10, {"train": 20, "test": 7}),
    "cifar100": ("cifar100", 100, {"train": 20, "test": 7}),
    "cars": ("cars196", 196, {"train": 20, "test": 7}),
    "flowers": ("oxford_flowers102", 102, {"train": 20, "validation": 5, "test": 7}),
    "tfflowers": ("tf_flowers", 5, {"train": 30}),
}


def slow_except(values, *quick):
    """Returns the values as test parameters, with all but the `quick` ones marked slow."""
    return [
        value if value in quick else pytest.param(value, marks=pytest.mark.slow) for value in values
    ]


def named(split, *span):
    return [f"{split}/{index}" for index in range(*span)]


# Each split's examples. ImageNet's files hold two each.
EXPECTED = {
    "imagenet": {
        "train": named("train", 40, 48),
        "minival": named("train", 40),
        "trainval": named("train", 48),
        "eval": named("validation", 6),
    },
    "imagenet21k": {
        "train": named("imagenet21k", 40, 48),
        "minival": named("imagenet21k", 32, 40),
        "eval": named("imagenet21k", 32),
    },
    "imagenettfds": {
        "train": named("train", 98),
        "minival": named("train", 98, 100),
        "trainval": named("train", 100),
        "eval": named("validation", 9),
    },
    **{
        name: {"train": named("train", 20), "eval": named("test", 7)}
        for name in ("cifar10", "cifar100", "cars")
    },
    "flowers": {"train": named("train", 20) + named("validation", 5), "eval": named("test", 7)},
    "tfflowers": {"train": named("train", 21), "eval": named("train", 21, 30)},
}


def labels_of(name, ds_name):
    """The classes of the example with this name. The last class and the first both occur."""
    index = int(name.partition("/")[2])
    last = recipes.DATA_SETS[ds_name]["data.num_classes"] - 1
    label = [last, 0, index % last][index % 3]
    return [label, 5000 + label % 7] if ds_name == "imagenet21k" else [label]


def write_records(folder, ds_name, **files):
    for split, total in files.items():
        for number in range(total):
            rows = []
            for index, name in enumerate(named(split, 2 * number, 2 * number + 2)):
                image, labels = shards.picture([total, number, index]), labels_of(name, ds_name)
                rows.append(
                    {"id": name.encode(), "image": image, "labels": labels}
                    if ds_name == "imagenet21k"
                    else {
                        "image/encoded": image,
                        "image/class/label": labels[0] + 1,
                        "image/class/synset": b"n%08d" % labels[0],
                        "image/filename": name.encode(),
                        "image/channels": 3,
                    }
                )
            shards.write(folder / f"{split}-{number:05d}-of-{total:05d}", rows)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def write(ds_name):
        root = tmp_path_factory.mktemp(ds_name)
        if ds_name == "imagenet":
            write_records(root, ds_name, train=24, validation=3)
        elif ds_name == "imagenet21k":
            write_records(root, ds_name, imagenet21k=24)
        else:
            name, classes, sizes = TFDS[ds_name]
            splits = {
                split: [labels_of(example, ds_name)[0] for example in named(split, size)]
                for split, size in sizes.items()
            }
            extra_labels = ["coarse_label"] if name == "cifar100" else []
            shards.prepared(root, name, classes, extra_labels, **splits)
        return root

    return write


def examples(source, parts):
    """The names and the labels that the pipeline reads from some shards."""

    def read(path, index, record):
        key = source.format.name_key or "id"
        name = tf.io.parse_single_example(record, {key: tf.io.FixedLenFeature([], tf.string)})[key]
        return name, records.parse(path, index, record, source).labels

    dataset = shards.stream(parts, source.format).map(read)
    return [(name.decode(), row[row >= 0].tolist()) for name, row in dataset.as_numpy_iterator()]


@pytest.mark.parametrize("ds_name", slow_except(recipes.DATA_SETS, "imagenet21k", "tfflowers"))
def test_each_split_has_its_own_examples_and_their_labels(ds_name, folder_of):
    splits = {}
    for name in EXPECTED[ds_name]:
        role = "eval" if name == "eval" else "train"
        source = opened(folder_of(ds_name), f"data.ds_name={ds_name},train.split={name}")
        splits[name] = getattr(source, role)
        assert splits[name].num_examples == len(EXPECTED[ds_name][name])
    read = iter(examples(source, [shard for split in splits.values() for shard in split.shards]))
    found = {name: list(itertools.islice(read, s.num_examples)) for name, s in splits.items()}
    for name, expected in EXPECTED[ds_name].items():
        assert found[name] == [(example, labels_of(example, ds_name)) for example in expected]
    distinct = [example for name in found if name != "trainval" for example, _ in found[name]]
    assert len(distinct) == len(set(distinct))


@pytest.mark.parametrize(
    ("ds_name", "hosts"), [("flowers", 4), ("tfflowers", 3), ("tfflowers", 16)]
)
def test_hosts_share_a_tfds_split_evenly(ds_name, hosts, folder_of):
    source = opened(folder_of(ds_name), f"data.ds_name={ds_name}")
    for split in (source.train, source.eval):
        shares = [split.host_shards(host, hosts) for host in range(hosts)]
        places = [[(s.path, index) for s in share for index in s.records] for share in shares]
        everything = [(s.path, index) for s in split.shards for index in s.records]
        assert sorted(sum(places, [])) == sorted(everything)
        assert max(map(len, places)) - min(map(len, places)) <= 1


@pytest.mark.both_stacks
def test_any_prepared_set_is_found_from_any_folder_above_it(folder_of):
    root = folder_of("flowers")
    places = [root, root / "oxford_flowers102", root / "oxford_flowers102/1.0.0"]
    for place, settings in itertools.product(places, ["", "data.ds_name=tfds:oxford_flowers102"]):
        source = opened(place, settings)
        assert (source.train.num_examples, source.eval.name) == (20, "validation")
        assert source.class_names[101] == "oxford_flowers102 101"
    for settings, code in [
        ("data.ds_name=cifar10", "other_tfds_set"),
        ("data.splits.train.tfds_split=nope[:5]", "no_such_split"),
        ("eval.split=minival", "no_such_split"),
        ("data.label_key=file_name", "unknown_record_key"),
    ]:
        with raises(code):
            opened(places[2], settings)


def test_a_set_is_prepared_by_train_but_not_by_inspect(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)

    class DrawnPictures(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {"x": tfds.features.Image(), "y": tfds.features.ClassLabel(num_classes=2)}
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            return ((i, {"x": io.BytesIO(shards.picture(i)), "y": i % 2}) for i in range(5))

    settings = "data.ds_name=tfds:drawn_pictures"
    [problem] = inspect(shards.config(tmp_path, settings), sample=True).problems
    assert "tfds build drawn_pictures" in problem.message
    assert not list(tmp_path.iterdir())
    assert opened(tmp_path, settings).train.class_counts == (3, 2)
    assert inspect(shards.config(tmp_path, settings), sample=True).ok


@pytest.mark.parametrize("recipe", slow_except(recipes.RECIPES, "tfflowersft"))
def test_each_recipe_trains_with_mixing_and_the_transpose(recipe, folder_of, tmp_path):
    ds_name = recipes.RECIPES[recipe]["data.ds_name"]
    flags = shards.toy_run("data.mixup_alpha=0.5", "data.cutmix_alpha=0.5")
    if recipe == "tfflowersft":
        flags["engine"] = "strategy"  # It starts faster. The slow cases use the stack's default.
    folders = {"data_dir": folder_of(ds_name), "model_dir": tmp_path}
    result = tputrain("train", dataset_cfg=recipe, **folders, **flags).json
    assert result["step"] == 3 and math.isfinite(result["eval"]["loss"])
    expected = [label for name in EXPECTED[ds_name]["eval"] for label in labels_of(name, ds_name)]
    counts = [row["num_examples"] for row in result["eval"]["per_class"]]
    assert [label for label, n in enumerate(counts) for _ in range(n)] == sorted(expected)
    assert result["eval"]["num_examples"] == len(EXPECTED[ds_name]["eval"])
    saved = (tmp_path / "config.yaml").read_text()
    assert "transpose_input: true" in saved and "cutmix_alpha: 0.5" in saved
