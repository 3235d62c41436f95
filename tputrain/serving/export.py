"""Converts a run's checkpoint or published weights, checks the result, and publishes it."""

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

from hparams import Config, overrides, validate
from hparams.errors import UserError, abbreviate
from hparams.overrides import Overrides
from tpu_utils import checkpoints, hub, storage
from tpu_utils.runtime import Device
from tputrain.api.results import Exported
from tputrain.serving import (
    eval_preprocessing,
    fitting,
    model_card,
    quantization_report,
    runtimes,
    scoring,
    versions,
)
from tputrain.serving.export_data import ExportData
from tputrain.serving.formats import safetensors_folder, saved_model, single_file
from tputrain.serving.options import ExportOptions
from tputrain.serving.runtimes import Runtime
from tputrain.serving.self_check import SelfCheck
from tputrain.serving.serving_model import ServingModel, is_backbone
from tputrain.serving.upgrade import FORMAT_VERSION, Description
from training import batch_of_one, device_settings, initial, published
from training.evaluation import leakage
from training.run import inference
from training.run.folder import Run
from training.state import restored_model

_log = logging.getLogger(__name__)
_FITTED_SETTINGS = ("temperature", "thresholds", "unknown_rate", "max_distance")


class Destination:
    """Where and how to export. The constructor checks that the folder can be written to."""

    def __init__(
        self,
        export_dir: str | os.PathLike,
        file_format: str,
        engine: str,
        options: ExportOptions | None = None,
    ) -> None:
        self.folder = storage.absolute(export_dir)
        self.file_format = file_format
        self.engine = engine
        self.options = options or ExportOptions()
        single_file.check_writable(file_format)
        versions.check_writable(self.folder, file_format)

    def check_model(self, config: Config) -> None:
        """Raises UserError if the format cannot hold this model. It needs no weights."""
        if self.file_format == "safetensors":
            safetensors_folder.check(config, self.options)


class UnknownNormalization(UserError):
    """Published weights do not record their input normalisation.

    Training can adapt to a wrong guess. An export of the unchanged weights cannot.
    """

    def __init__(self, location: str) -> None:
        super().__init__(
            f"{location} does not record how its input was normalised. Set model.normalization in "
            "--hparam_str: "
            "torch for ImageNet's mean and standard deviation, or tf for -1 to 1 (Google's ViTs, "
            "AdvProp, and google/automl's ft preprocessing).",
            code="unknown_normalization",
        )


def on_this_machine(device: Device) -> contextlib.AbstractContextManager:
    """Places ops on the local machine.

    After training on a pod they would run on its workers, which cannot see our scratch folder.
    """
    if device.resolver:
        return tf.device("/job:localhost")
    return contextlib.nullcontext()


def from_run(
    run: Run, user: Overrides, checkpoint: str | int | None, destination: Destination
) -> Exported:
    """Exports one of a run's checkpoints. None means the one that the run chose as its model."""
    saved = run.read()
    # --class_names renames the export's classes. The data keeps the run's names.
    settings = {key: value for key, value in user.items() if key != "data.class_names"}
    data_config = inference.for_inference(run, saved, settings)
    config = _with_class_names(
        data_config, data_config.data.class_names, user.get("data.class_names")
    )
    if "data.data_dir" not in user:
        # The run's shards keep their pixel range and bands, even if the export is given others.
        of_run = {
            "data.pixel_range": saved.config.data.pixel_range,
            "data.bands": saved.config.data.bands,
        }
        data_config = overrides.apply(data_config, of_run)

    prefix = run.checkpoint(checkpoint)
    step = checkpoints.step_of(prefix)
    choice = leakage.best_if_selected(run, step) or {}
    origin = {
        "run_id": saved.run_id,
        "step": step,
        "data_set_id": saved.data_set_id_at(step),
        "chosen_on": choice.get("images_id"),
        "weights": config.scored_weights,
    }
    if saved.config.is_probe(step):
        origin["probe"] = True
        _log.info("Exporting the probe.")
    else:
        _log.info("Exporting the %s weights of step %d.", config.scored_weights, step)
    return _export(config, prefix, origin, destination, ExportData(data_config, run, step), run)


def from_weights(user: Overrides, destination: Destination) -> Exported:
    """Exports the weights that `train.ft_init_ckpt` names, with their own preprocessing."""
    location = user["train.ft_init_ckpt"]
    weights = initial.load(location, user.get("train.ft_init_ema", True))
    if weights.normalization_is_guessed and "model.normalization" not in user:
        raise UnknownNormalization(location)
    new_names = user.get("data.class_names")
    if weights.text_tower and new_names:
        published.check_zero_shot_names(weights.text_tower, new_names)
        weights = weights.for_classes(new_names)
    config = published.config_for(weights, weights.num_classes, user)
    validate.check_settings(config, user)
    config = device_settings.portable(config)

    if weights.num_classes:
        config = _with_class_names(config, weights.class_names, new_names)
    elif destination.file_format == "safetensors":
        raise UserError(
            f"{location} has no classifier, and --export_format=safetensors is for classifiers. "
            "Train one first, with `tputrain train --init_from`, or use another format.",
            code="no_classifier",
        )
    elif new_names:
        raise UserError(
            f"{location} has no classifier, so its export gives embeddings. Leave out "
            "--class_names, or train a classifier first, with `tputrain train --init_from`. Only a "
            f"SigLIP with its text tower and its {hub.TOKENIZER} can classify by names alone.",
            code="no_classifier",
        )

    with tempfile.TemporaryDirectory() as scratch:
        prefix = checkpoints.prefix(scratch, 0)
        published.save_checkpoint(config, weights, prefix)
        data = _data_for_published_weights(config)
        return _export(config, prefix, {"init_from": location}, destination, data)


def _data_for_published_weights(config: Config) -> ExportData | None:
    """Returns the data of --data_dir, if any. Its classes need not be the model's."""
    if not config.data.data_dir:
        return None
    any_classes = {"data.class_names": None, "data.num_classes": None, "data.multiclass": None}
    return ExportData(
        overrides.apply(config, any_classes), model_class_names=config.data.class_names or ()
    )


def _with_class_names(
    config: Config, model_names: Sequence[str] | None, new_names: Sequence[str] | None
) -> Config:
    """Sets the export's class names: the new ones, or else the model's, or else numbers."""
    num_classes = config.model.num_classes
    if not model_names:
        model_names = [str(index) for index in range(num_classes)]
    names = new_names or model_names
    if len(names) != num_classes:
        raise UserError(
            f"--class_names gives {len(names)} names, but the model has {num_classes} classes. "
            "Give one name for each, in order.",
            code="wrong_class_count",
        )
    for index, name in enumerate(names):
        was_moved = name != model_names[index] and name in model_names
        if was_moved and not name.isdecimal():
            raise UserError(
                f"--class_names has {name!r} as class {index}, where the model has "
                f"{model_names[index]!r}, so the export would give wrong answers. List the names "
                f"in the model's order: {abbreviate(list(model_names))}.",
                code="wrong_class_order",
            )
    return overrides.apply(config, {"data.class_names": names})


def _export(
    config: Config,
    prefix: str,
    origin: dict[str, Any],
    destination: Destination,
    data: ExportData | None,
    run: Run | None = None,
) -> Exported:
    """Exports the checkpoint `prefix`. `origin` is the description's keys for where it is from."""
    config = device_settings.portable(config)
    options = destination.options
    file_format = destination.file_format
    destination.check_model(config)
    options.check(config, data)
    calibration_images = None
    if data and options.quantize == "int8":
        calibration_images = data.calibration_images()

    # A GPU may multiply in TF32, and would then disagree with ONNX and TFLite on the CPU.
    with tf.device("/CPU:0"):
        served = ServingModel(config, restored_model(config, prefix))
        fit = fitting.Fit()
        if data and options.fitting_flags:
            forward = _forward_for_fitting(served, file_format, calibration_images)
            fit = fitting.fit(config, forward, data, options)
            served = dataclasses.replace(served, postprocessing=fit.postprocessing)
        description = _describe(served, origin, options.quantize, fit)

        self_check = SelfCheck(served)
        quantization = None
        with tempfile.TemporaryDirectory() as scratch:
            export = _write_float32(served, prefix, description, destination, scratch)
            self_check.verify(export)
            if options.quantize:
                float32 = export
                export = _write_quantized(served, float32, description, calibration_images, scratch)
                self_check.verify(export)
                quantization = quantization_report.compare(
                    config, float32, export, data, calibration_images, options.max_loss
                )
            if file_format == "safetensors":
                model_card.write(export.folder, served, run, origin.get("step"))
            export_path = versions.publish(export.folder, destination.folder)

    return Exported(
        export_path=export_path,
        export_format=file_format,
        step=origin.get("step"),
        weights=origin.get("weights"),
        init_from=origin.get("init_from"),
        embedding_size=description.get("embedding_size"),
        fitted=fit.fitted,
        flagging=fit.flagging,
        quantization=quantization,
        tta=description.get("tta"),
    )


def _forward_for_fitting(
    served: ServingModel, file_format: str, calibration_images: np.ndarray | None
) -> fitting.Forward:
    """Returns the network whose outputs the post-processing is fitted to.

    Rounding to 8 bits moves every embedding away from its centroid. An int8 export is therefore
    fitted to a temporary int8 model.
    """
    if calibration_images is None:
        return functools.partial(batch_of_one.call_with_two_or_more, served.forward)

    format_module = single_file.module(file_format)
    float32_content = format_module.convert(served, {})
    int8 = format_module.Model(format_module.quantize(served, float32_content, calibration_images))

    def forward(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        probabilities = int8.predict(images)["probabilities"]
        return scoring.to_logits(served.config, probabilities), int8.embed(images)

    return forward


def _describe(
    served: ServingModel, origin: dict[str, Any], quantize: str | None, fit: fitting.Fit
) -> Description:
    """Returns the content of the export's tputrain.json."""
    config = served.config
    description = {
        "format_version": FORMAT_VERSION,
        "model_name": _without_folder(config.model.model_name),
        **origin,
        **eval_preprocessing.describe(config),
        "quantize": quantize,
        "loss_type": config.train.loss_type or "softmax",
        "multi_label": bool(config.data.multiclass),
    }
    if "init_from" in origin:
        description["init_from"] = _without_folder(origin["init_from"])
    if is_backbone(config):
        description["embedding_size"] = served.with_embeddings.outputs[1].shape[-1]
    if config.eval.tta:
        description["tta"] = True
    fitted = fit.fitted
    if fitted:
        for name in _FITTED_SETTINGS:
            if getattr(fitted, name) is not None:
                description[name] = getattr(fitted, name)
        description["fitted_on"] = {"split": fitted.split, "num_examples": fitted.num_examples}
    if fit.flagging:
        description["flag_classes"] = fit.flagging.classes
        description["flag_threshold"] = fit.flagging.threshold
        description["target_recall"] = fit.flagging.target_recall
    description["class_names"] = config.data.class_names or []
    return description


def _without_folder(location: str) -> str:
    """Drops the folders of a local path, which the people who get the export should not see."""
    return location if hub.is_hub(location) else os.path.basename(location)


def _write_float32(
    served: ServingModel,
    prefix: str,
    description: Description,
    destination: Destination,
    scratch: str,
) -> Runtime:
    """Writes the unquantised export under `scratch`, and loads it back."""
    file_format = destination.file_format
    if file_format == "saved_model":
        folder = saved_model.write(
            served.config, prefix, destination.engine, scratch, served.postprocessing
        )
    elif file_format == "safetensors":
        folder = storage.join(scratch, "float32")
        safetensors_folder.write(served, folder)
    else:
        folder = storage.join(scratch, "float32")
        content = single_file.module(file_format).convert(served, description)
        storage.write_bytes(storage.join(folder, versions.MODEL_FILES[file_format]), content)
    storage.write_json(storage.join(folder, versions.DESCRIPTION), description | {"quantize": None})
    return runtimes.open_version(folder)


def _write_quantized(
    served: ServingModel,
    float32: Runtime,
    description: Description,
    calibration_images: np.ndarray | None,
    scratch: str,
) -> Runtime:
    """Writes a quantised copy of the float32 export under `scratch`, and loads it back."""
    format_module = single_file.module(float32.file_format)
    float32_content = storage.read_bytes(float32.model_file)
    content = format_module.quantize(served, float32_content, calibration_images)
    folder = storage.join(scratch, "quantized")
    storage.write_bytes(storage.join(folder, versions.MODEL_FILES[float32.file_format]), content)
    storage.write_json(storage.join(folder, versions.DESCRIPTION), description)
    return runtimes.open_version(folder)
