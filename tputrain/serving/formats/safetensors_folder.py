"""The safetensors format: a folder that timm or transformers loads with its own call.

The library must give our probabilities. A temperature is folded into the classifier, and whatever
else the library cannot do is refused.
"""

from __future__ import annotations

import numpy as np

from hparams import Config, architectures, overrides
from hparams.errors import UserError
from models.builder import CLASSIFIER_BIAS, CLASSIFIER_KERNEL
from models.weights import pretrained, saving
from tputrain.serving import eval_preprocessing
from tputrain.serving.options import ExportOptions
from tputrain.serving.serving_model import Outputs, ServingModel
from training import batch_of_one, losses
from training.state import model_for


class Model:
    """The folder, read back as --init_from reads it."""

    def __init__(self, folder: str) -> None:
        weights = pretrained.load(folder)
        config = overrides.apply(
            Config(),
            architectures.defaults(weights.overrides["model.model_name"]),
            weights.overrides,
            {
                "model.num_classes": weights.num_classes,
                "train.loss_type": "sigmoid" if weights.multi_label else None,
                "runtime.mixed_precision": False,
            },
        )
        model = model_for(config, config.eval_shape)
        pretrained.restore(model, weights, keep_classifier=True)
        self._served = ServingModel(config, model)

    def predict(self, images: np.ndarray) -> Outputs:
        logits, _ = batch_of_one.call_with_two_or_more(self._served.forward, images)
        return {"probabilities": losses.probabilities(self._served.config, logits).numpy()}

    def embed(self, images: np.ndarray) -> np.ndarray:
        _, embeddings = batch_of_one.call_with_two_or_more(self._served.forward, images)
        return np.asarray(embeddings)


def check(config: Config, options: ExportOptions) -> None:
    """Raises UserError unless the library would give this model's probabilities."""
    decision_flags = [flag for flag in options.fitting_flags if flag != "--calibrate"]
    if decision_flags:
        flags = " and ".join(decision_flags)
        raise _lacks(
            "head", f"give only probabilities, so they cannot apply {flags}", "Leave that out"
        )
    if architectures.family(config.model.model_name) == "siglip" and config.model.pooling != "mean":
        raise _lacks(
            "head",
            "classify with SigLIP only from the mean of its patches",
            "Train with --hparam_str=model.pooling=mean",
        )
    if config.model.pooling == "attention":
        raise _lacks(
            "head",
            "do not have this model's attention head",
            "Train with --hparam_str=model.pooling=token",
        )
    if config.eval.tta:
        raise _lacks("head", "have no test-time augmentation", "Leave out --tta")
    if config.model.in_channels != 3:
        raise _lacks(
            "preprocessing",
            "do not turn images grey, as this model needs",
            "Train with --hparam_str=model.in_channels=3",
        )
    saving.check(config)
    _check_preprocessing(config)


def _check_preprocessing(config: Config) -> None:
    for key in ("data.pixel_range", "data.bands"):
        if overrides.get(config, key):
            raise _lacks(
                "preprocessing",
                f"read 8-bit RGB images, and cannot apply this model's {key}",
                f"If you will prepare such images yourself, export with --hparam_str={key}=None",
            )
    if not config.eval_shape.is_square:
        raise UserError(
            "--export_format=safetensors needs a square image size. Train or export with one, such "
            f"as --image_size={config.eval_shape.long_side}, or use --export_format=onnx.",
            code="library_lacks_preprocessing",
        )
    steps = eval_preprocessing.describe(config)
    if steps["crop_first"] or not steps["antialias"]:
        raise _lacks(
            "preprocessing",
            f"do not resize and crop as data.preprocessing={config.preprocessing} does",
            "Train or export with --hparam_str=data.preprocessing=timm (`tputrain eval` with the "
            "same flag gives the scores)",
        )


def _lacks(part: str, what_libraries_do: str, fix: str) -> UserError:
    return UserError(
        f"--export_format=safetensors is for timm and transformers, which {what_libraries_do}. "
        f"{fix}, or use another format, such as --export_format=onnx.",
        code=f"library_lacks_{part}",
    )


def write(served: ServingModel, folder: str) -> None:
    """Writes the weights and the library's config files. `check` must have passed."""
    weights = saving.weights_at_input_size(served.model)
    temperature = np.float32(served.postprocessing.temperature or 1)
    for name in (CLASSIFIER_KERNEL, CLASSIFIER_BIAS):
        weights[name] = weights[name] / temperature
    # Other families of preprocessing ignore some of these keys, so give the values in effect.
    steps = eval_preprocessing.describe(served.config)
    config = overrides.apply(
        served.config,
        {"data.whole_image": steps["whole_image"], "data.interpolation": steps["interpolation"]},
    )
    saving.save(folder, config, weights, sigmoid=losses.uses_sigmoid(config))
