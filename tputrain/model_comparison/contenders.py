"""The two kinds of model that can be compared: a run's checkpoint, and an export."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from hparams import Config, overrides
from hparams.overrides import Overrides
from input_pipeline.source import Source
from tpu_utils import checkpoints
from tputrain.reports import answers
from tputrain.serving import provenance, runtimes, scoring, versions
from tputrain.serving.serving_model import Outputs
from training.evaluation import examples, leakage, metrics
from training.run import history, inference
from training.run.folder import Run
from training.run.history import History

# From a batch of uint8 images to the outputs that an export has, and the logits.
Classify = Callable[[np.ndarray], tuple[Outputs, np.ndarray]]


class Contender:
    """A model in a comparison. What is not known about it stays None."""

    name: str
    folder: str
    config: Config  # With the user's overrides.
    details: metrics.Scores  # The keys of its scores that say which model it is.
    run: Run | None = None
    trained_on: History | None = None
    chosen_on_split: str | None = None  # The split of its own data that chose the checkpoint.

    @property
    def class_names(self) -> tuple[str, ...]:
        numbers = tuple(map(str, range(self.config.model.num_classes)))
        return self.config.data.class_names or numbers

    def load(self) -> Classify:
        raise NotImplementedError

    def was_chosen_on(self, source: Source) -> bool:
        """Whether exactly the images of `source.eval` chose the checkpoint."""
        raise NotImplementedError


class RunContender(Contender):
    run: Run

    def __init__(self, name: str, run: Run, user: Overrides, checkpoint: str | int | None) -> None:
        self.name = name
        self.folder = run.folder
        self.run = run
        self.config = inference.for_inference(run, run.read(), user)
        self._prefix = run.checkpoint(checkpoint)
        self._step = checkpoints.step_of(self._prefix)
        self.details = {"step": self._step, **metrics.evaluation_settings(self.config)}
        if self.config.is_probe(self._step):
            self.details["probe"] = True
        self.trained_on = history.read(run.folder).before(self._step)
        best = leakage.best_if_selected(run, self._step)
        self.chosen_on_split = best["split"] if best else None

    def load(self) -> Classify:
        to_logits = examples.classifier(self.config, self._prefix)

        def classify(images: np.ndarray) -> tuple[Outputs, np.ndarray]:
            logits = to_logits(images).numpy()
            return answers.outputs_from_logits(self.config, logits), logits

        return classify

    def was_chosen_on(self, source: Source) -> bool:
        return bool(leakage.Leakage(self.run, source).selection(self._step))


class ExportContender(Contender):
    def __init__(self, name: str, folder: str, user: Overrides) -> None:
        self.name = name
        self.folder = folder
        self._export = runtimes.open_version(versions.newest(folder))
        self.config = overrides.apply(Config(), user, scoring.to_config_overrides(self._export))
        description = self._export.description
        self.details = {
            # An export of published weights records neither of these two.
            "step": description["step"] or 0,
            "weights": description["weights"] or "raw",
            "export_path": self._export.folder,
            "export_format": self._export.file_format,
        }
        self.details |= {key: True for key in ("tta", "probe") if description[key]}
        if description["loss_type"] is None:
            self.details["loss"] = None  # Its logits cannot be worked out from its probabilities.

    def load(self) -> Classify:
        def classify(images: np.ndarray) -> tuple[Outputs, np.ndarray]:
            outputs = self._export.run(images)
            return outputs, scoring.to_logits(self.config, outputs["probabilities"])

        return classify

    def was_chosen_on(self, source: Source) -> bool:
        return provenance.was_chosen_on(self._export, source)
