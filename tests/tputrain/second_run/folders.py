"""Tiny folders of images to train on twice, and an independent reading of what a run holds."""

import csv
import io
import json
import shutil

import numpy as np
import tensorflow as tf
import yaml
from PIL import Image, PngImagePlugin

from input_pipeline.preprocessing import for_evaluation
from tests.conftest import tputrain
from tputrain.data import images
from training.evaluation import metrics
from training.run.folder import Run
from training.state import restored_model

COLOURS = ("blue", "green", "red")
ENGINE = {"engine": "strategy"}
TOY = {"model_name": "toy", "image_size": 16, "batch_size": 8, **ENGINE}
# With --lr=1, each step of this all but erases the kernels.
SGD = "train.optimizer=sgd,train.lr_sched=constant,train.lr_warmup_epoch=0,train.weight_decay=1"
SGD += ",train.layer_decay=1,train.ema_decay=0,eval.best_metric=loss"


def draw(path, colour, seed):
    """Noise with a tint, which any backbone tells apart."""
    pixels = np.random.default_rng(seed).integers(0, 120, (16, 16, 3), np.uint8)
    pixels[..., 2 - COLOURS.index(colour)] += 120
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def draw_folder(folder, per_class=10, seed=0):
    for index, colour in enumerate(COLOURS):
        for number in range(seed + index * 100, seed + index * 100 + per_class):
            draw(folder / colour / f"{number}.png", colour, number)
    return folder


def relabel(folder, old, new, count):
    for path in sorted((folder / old).iterdir(), key=lambda path: int(path.stem))[:count]:
        shutil.move(path, folder / new / path.name)


def retag(path, comment):
    tags = PngImagePlugin.PngInfo()
    tags.add_text("Comment", str(comment))
    Image.open(io.BytesIO(path.read_bytes())).save(path, pnginfo=tags)


def resave(path):
    """Saves the same pixels as other bytes, with an opaque alpha channel or without it again."""
    image = Image.open(io.BytesIO(path.read_bytes()))
    image.convert("RGBA" if image.mode == "RGB" else "RGB").save(path, compress_level=1)


def pixels_of(content):
    """What identifies an image in these tests."""
    return Image.open(io.BytesIO(content)).convert("RGB").tobytes()


def decision(path, **cells):
    """A row of tputrain-corrections.csv, as `audit` writes it and a person fills it in."""
    digest = images.check(path.read_bytes()).pixel_digest
    name = f"{path.parent.name}/{path.name}"
    return {"file": name, "was": path.parent.name, "pixel_digest": f"{digest:016x}", **cells}


def write_corrections(folder, rows):
    with (folder / "tputrain-corrections.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["file", "label", "exclude", "was", "pixel_digest"])
        writer.writeheader()
        writer.writerows(rows)


def train(photos, run, hparams="", **flags):
    flags = TOY | {"epochs": 2, "hparam_str": f"eval.cost_share=0,{hparams}"} | flags
    return tputrain("train", data_dir=photos, model_dir=run, **flags)


def probe(photos, run, weights, **flags):
    flags = {"dataset_cfg": "probe", "init_from": weights, **ENGINE, **flags}
    return tputrain("train", data_dir=photos, model_dir=run, **flags)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def named_step(run):
    """The step of the run's model, as its files state it."""
    best = run / "archive/best.json"
    if best.exists():
        return json.loads(best.read_text())["step"]
    return max(int(path.stem.rpartition("-")[2]) for path in run.glob("model.ckpt-*.index"))


def records(data_dir):
    """The split, the content and the class of each record that a folder's manifest lists."""
    manifest = json.loads((data_dir / "manifest.json").read_text())
    for split, entry in manifest["splits"].items():
        for shard in entry["shards"]:
            for record in tf.compat.v1.io.tf_record_iterator(str(data_dir / shard["name"])):
                features = tf.train.Example.FromString(record).features.feature
                (label,) = features["image/class/label"].int64_list.value
                (content,) = features["image/encoded"].bytes_list.value
                yield split, content, manifest["class_names"][label - 1]


def examples(run, split):
    """The content and the class of each image in a split of the run's own shards."""
    data_dir = run / yaml.safe_load((run / "config.yaml").read_text())["data"]["data_dir"]
    return {content: label for name, content, label in records(data_dir) if name == split}


def probabilities(run, step, files):
    """What the checkpoint of this step answers for the files' contents."""
    config = Run(run).read().config
    folder = run if (run / f"model.ckpt-{step}.index").exists() else run / "archive"
    model = restored_model(config, f"{folder}/model.ckpt-{step}")
    pixels = [for_evaluation(tf.io.decode_png(file, 3), config) for file in files]
    return tf.nn.softmax(metrics.forward(config, model, np.stack(pixels))).numpy()
