"""Holds an export's options, and checks that the model and the data allow them."""

from __future__ import annotations

import dataclasses
import math

from hparams import Config
from hparams.errors import UserError
from tputrain.api.requests import Export
from tputrain.serving.export_data import ExportData
from tputrain.serving.serving_model import is_backbone
from training.evaluation import flagging
from training.probe.out_of_fold import OutOfFold

_MIN_FITTING_IMAGES = 10


@dataclasses.dataclass(frozen=True)
class ExportOptions:
    """The flags of `tputrain export` that quantise the model or fit its post-processing."""

    quantize: str | None = None
    max_loss: float = Export.max_loss
    calibrate: bool = False
    thresholds: bool = False
    unknown_rate: float | None = None
    flag_classes: tuple[str, ...] = ()  # As the user gave them: each may have commas.
    target_recall: float = Export.target_recall
    user_chose_split: bool = False

    @property
    def fitting_flags(self) -> list[str]:
        """Those of the given flags that fit something on labelled images."""
        names = ("calibrate", "thresholds", "unknown_rate", "flag_classes")
        return [f"--{name}" for name in names if getattr(self, name)]

    @property
    def _only_flags(self) -> bool:
        return self.fitting_flags == ["--flag_classes"]

    def probe_predictions(self, data: ExportData) -> OutOfFold | None:
        """Returns the out-of-fold predictions that the threshold of `flagged` is also fitted on."""
        if self.flag_classes and self.quantize != "int8":  # int8 gives other probabilities.
            return data.probe_predictions
        return None

    def needs_eval_split(self, data: ExportData) -> bool:
        """Whether anything is to be fitted that a probe's out-of-fold predictions cannot serve."""
        return not self._only_flags or self.probe_predictions(data) is None

    def check(self, config: Config, data: ExportData | None) -> None:
        """Raises UserError if these options cannot be applied with this model and data."""
        if self.quantize == "int8" and data is None:
            raise UserError(
                "--quantize=int8 measures the model's activations on images. Give a --data_dir of "
                "images like those that it will see.",
                code="int8_needs_images",
            )
        if not self.fitting_flags:
            return
        flags = " and ".join(self.fitting_flags)
        if is_backbone(config) or data is None or not data.has_model_classes:
            raise UserError(
                f"Fitting the values for {flags} needs a classifier, and images labelled with "
                "its classes. Give a --data_dir that has the model's classes, or train these "
                "weights on your images first, and export that run.",
                code="fitting_needs_labels",
            )
        if self.thresholds and not config.data.multiclass:
            raise UserError(
                "--thresholds is for multi-label models, and this model gives one label to an "
                "image. Leave it out. To reject unfamiliar images, use --unknown_rate.",
                code="thresholds_need_multi_label",
            )
        if self.flag_classes:
            flagging.class_mask(config, self.flag_classes)  # Refuses a wrong name early.
        if self.needs_eval_split(data):
            self._check_split(flags, data)
        if self.unknown_rate:
            _check_unknown_rate(self.unknown_rate, data)

    def _check_split(self, flags: str, data: ExportData) -> None:
        if data.eval_split.name == "test" and not self.user_chose_split:
            raise UserError(
                f"The data has no validation split, and fitting the values for {flags} on the "
                "test split would "
                "make the test scores too optimistic. Give a --data_dir of other images, or add "
                "--split=test to use that split anyway.",
                code="fitting_on_test_split",
            )
        # The threshold of `flagged` has its own minimum, which follows from the target.
        if data.num_unseen < _MIN_FITTING_IMAGES and not self._only_flags:
            raise UserError(
                f"Fitting the values for {flags} needs at least {_MIN_FITTING_IMAGES} images that "
                "the model was "
                f"not trained on, and the {data.eval_split.name} split has {data.num_unseen}. "
                "Give a --data_dir or --split with more images.",
                code="too_few_images_to_fit",
            )


def _check_unknown_rate(rate: float, data: ExportData) -> None:
    # The lowest rate that n images can estimate is 1 / (n + 1).
    if (data.num_unseen + 1) * rate < 1:
        needed = math.ceil(1 / rate) - 1
        raise UserError(
            f"--unknown_rate={rate:g} needs {needed:,} images that the model was not trained on, "
            f"and the {data.eval_split.name} split has {data.num_unseen}. Give a --data_dir with "
            "more images, or raise --unknown_rate.",
            code="too_few_images_for_rate",
        )
    if data.train_split_is_eval_split:
        raise UserError(
            "--unknown_rate learns what each class looks like from one split, and sets its "
            f"threshold on another, but both would be the {data.eval_split.name} split. Give "
            "another --split, such as validation.",
            code="centroids_need_other_split",
        )
