"""From a run's checkpoint, or from published weights, to a checked and published export."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import os
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hparams import Config, architectures, overrides, validate
from hparams.errors import UserError, abbreviate
from hparams.overrides import Overrides
from models.parts import CLASSIFIER
from models.weights import pretrained
from tpu_utils import checkpoints, hub, storage
from tpu_utils.runtime import Device
from tputrain.serving import answers, quantizing, runtimes, versions, views
from tputrain.serving.answers import ServingModel
from tputrain.serving.formats import saved_model, single_file
from tputrain.serving.refining import Network, Refinements
from tputrain.serving.samples import Samples
from tputrain.serving.self_check import SelfCheck
from training import device_settings, initial, lone_images
from training.evaluation import leakage
from training.run import inference
from training.run.folder import Run
from training.state import model_for, restored_model, scored_variables

_log = logging.getLogger(__name__)
_SETTINGS = ("temperature", "thresholds", "unknown_rate", "max_distance")


class Destination:
    """Where and how to export. Making one checks that the folder can be written to."""

    def __init__(
        self, export_dir: str | os.PathLike, file_format: str, engine: str, **refinements: Any
    ) -> None:
        self.folder = storage.absolute(export_dir)
        self.file_format, self.engine = file_format, engine
        self.refinements = Refinements(**refinements)
        single_file.check_writable(file_format)
        versions.check_writable(self.folder, file_format)


def on_this_machine(device: Device) -> contextlib.AbstractContextManager:
    """After training on a pod, ops run on its workers, which cannot see our scratch folder."""
    return tf.device("/job:localhost") if device.resolver else contextlib.nullcontext()


def from_run(
    run: Run, user: Overrides, which: str | int | None, destination: Destination
) -> dict[str, Any]:
    saved = run.read()
    settings = {key: value for key, value in user.items() if key != "data.class_names"}
    own = inference.for_inference(run, saved, settings)
    config = _named(own, own.data.class_names, user.get("data.class_names"))
    if "data.data_dir" not in user:  # Its own shards keep their range, whatever the export's is.
        own = overrides.apply(own, {"data.pixel_range": saved.config.data.pixel_range})
    prefix = run.checkpoint(which)
    step = checkpoints.step_of(prefix)
    choice = leakage.choice_among_several(run, step) or {}
    origin = {
        "run_id": saved.run_id,
        "step": step,
        "data_set_id": saved.data_set_id_at(step),
        "chosen_on": choice.get("images_id"),
        "weights": config.scored_weights,
    }
    _log.info("Exporting the %(weights)s weights of step %(step)d.", origin)
    return _export(config, prefix, origin, destination, Samples(own, run, step))


class UnknownNormalization(UserError):
    """Training would adapt to a wrong guess. An export of the weights as they are would not."""

    def __init__(self, location: str) -> None:
        super().__init__(
            f"{location} does not record how its input was normalised. Give model.normalization: "
            "torch for ImageNet's mean and deviation, or tf for -1 to 1 (Google's ViTs, AdvProp, "
            "and upstream's ft preprocessing).",
            code="unknown_normalization",
        )


def from_weights(user: Overrides, destination: Destination) -> dict[str, Any]:
    """Serves `train.ft_init_ckpt` as it is, with the preprocessing that it brings."""
    location = user["train.ft_init_ckpt"]
    weights = initial.load(location, user.get("train.ft_init_ema", True))
    if weights.normalization_is_guessed and "model.normalization" not in user:
        raise UnknownNormalization(location)
    config = overrides.apply(
        Config(),
        architectures.defaults(weights.overrides["model.model_name"]),
        weights.overrides,
        {"data.multiclass": True, "train.loss_type": "sigmoid"} if weights.multi_label else {},
        user,
        {"model.num_classes": weights.num_classes or 1, "train.ema_decay": 0},
    )
    validate.check_settings(config, user)
    config, names = device_settings.portable(config), user.get("data.class_names")
    if weights.num_classes:
        config = _named(config, weights.class_names, names)
    elif names:
        raise UserError(
            f"{location} has no classifier, so its export gives embeddings. Leave out "
            "--class_names, or train a classifier first, with `tputrain train --init_from`.",
            code="no_classifier",
        )
    model = model_for(config, config.eval.isize)
    pretrained.restore(model, weights, keep_classifier=bool(weights.num_classes))
    with tempfile.TemporaryDirectory() as scratch:
        prefix = checkpoints.prefix(scratch, 0)
        checkpoints.save(prefix, {checkpoints.STEP: np.int64(0), **scored_variables(config, model)})
        return _export(config, prefix, {"init_from": location}, destination, _samples(config))


def _samples(config: Config) -> Samples | None:
    """For published weights, any images will do, whatever their classes."""
    if not config.data.data_dir:
        return None
    unset = dict.fromkeys(["data.class_names", "data.num_classes", "data.multiclass"])
    return Samples(overrides.apply(config, unset), class_names=config.data.class_names or ())


def _named(config: Config, own: Sequence[str] | None, given: Sequence[str] | None) -> Config:
    """With the `given` class names, or else the model's `own`, or else numbers."""
    count = config.model.num_classes
    own = own or [str(index) for index in range(count)]
    names = given or own
    if len(names) != count:
        raise UserError(
            f"--class_names gives {len(names)} names, but the model has {count} classes. Give one "
            "name for each, in order.",
            code="wrong_class_count",
        )
    for index, name in enumerate(names):
        if name != own[index] and name in own and not name.isdecimal():
            raise UserError(
                f"--class_names has {name!r} as class {index}, where the model has {own[index]!r}, "
                "so the export would give wrong answers. List the names in the model's order: "
                f"{abbreviate(list(own))}.",
                code="wrong_class_order",
            )
    return overrides.apply(config, {"data.class_names": names})


def _export(
    config: Config, prefix: str, origin: dict, destination: Destination, samples: Samples | None
) -> dict[str, Any]:
    config, figures = device_settings.portable(config), {}
    wanted, file_format = destination.refinements, destination.file_format
    wanted.check(config, samples)
    images = samples.for_calibration() if samples and wanted.quantize == "int8" else None
    served = ServingModel(config, restored_model(config, prefix))
    if answers.is_backbone(config):
        origin = {**origin, "embedding_size": served.with_embeddings.outputs[1].shape[-1]}
    if config.eval.tta:
        origin = {**origin, "tta": True}
    if samples and wanted.to_fit:
        head, figures["fitted"] = wanted.fit(config, _network(served, file_format, images), samples)
        served = dataclasses.replace(served, head=head)
    description = _description(config, origin, wanted.quantize, figures.get("fitted"))
    check = SelfCheck(served)
    with tempfile.TemporaryDirectory() as scratch:
        if file_format == "saved_model":
            folder = saved_model.write(config, prefix, destination.engine, scratch, served.head)
            export = _opened(folder, description)
        else:
            writer, name = single_file.module(file_format), versions.MODEL_FILES[file_format]
            content = writer.convert(served, description)
            plain = description | {"quantize": None}
            export = _opened(storage.join(scratch, "float32"), plain, {name: content})
        check.verify(export)
        if wanted.quantize:
            twin, files = export, {name: writer.quantize(served, content, images)}
            export = _opened(storage.join(scratch, wanted.quantize), description, files)
            check.verify(export)
            found = quantizing.compare(config, twin, export, samples, images, wanted.max_loss)
            figures["quantization"] = {"type": wanted.quantize, **found}
        path = versions.publish(export.folder, destination.folder)
    return {"export_path": path, "export_format": file_format, **origin, **figures}


def _network(served: ServingModel, file_format: str, int8_images: np.ndarray | None) -> Network:
    """What to fit the head to. Rounding to 8 bits moves every embedding away from its centroid,
    so an int8 export is fitted to an int8 draft of itself, whose classifier is not rounded."""
    if int8_images is None:
        return functools.partial(lone_images.paired, served.traced)
    writer, classifier = single_file.module(file_format), served.model.get_layer(CLASSIFIER)
    draft = writer.Model(writer.quantize(served, writer.convert(served, {}), int8_images))
    return lambda images: (classifier(embeddings := draft.embed(images)), embeddings)


def _description(
    config: Config, origin: dict, quantize: str | None, fitted: dict | None
) -> dict[str, Any]:
    description = {
        "format_version": versions.FORMAT_VERSION,
        "model_name": _without_folder(config.model.model_name),
        **origin,
        **views.describe(config),
        "quantize": quantize,
        "loss_type": config.train.loss_type or "softmax",
        "multi_label": bool(config.data.multiclass),
    }
    if "init_from" in origin:
        description["init_from"] = _without_folder(origin["init_from"])
    if fitted:
        description |= {name: fitted[name] for name in _SETTINGS if name in fitted}
        description["fitted_on"] = {name: fitted[name] for name in ("split", "num_examples")}
    return description | {"class_names": config.data.class_names or []}


def _without_folder(location: str) -> str:
    """An export is handed to others, who should not learn its maker's paths."""
    return location if hub.is_hub(location) else os.path.basename(location)


def _opened(
    folder: str, description: dict, files: dict[str, bytes] | None = None
) -> runtimes.Runtime:
    for name, content in (files or {}).items():
        storage.write_bytes(storage.join(folder, name), content)
    storage.write_json(storage.join(folder, versions.DESCRIPTION), description)
    return runtimes.open_version(folder)
