"""A run's best checkpoints on the validation split, which are kept in `archive/`.

Two scores are comparable only if they have the same *basis*: the same examples, preprocessing,
kind of weights (EMA or raw) and metric. `bests.json` holds the best scores of every basis.
`best.json` holds those of the most recent basis, and that checkpoint is the run's model. Without
`best.json`, the run's model is its last checkpoint.
"""

from __future__ import annotations

import hashlib
import math
from typing import TYPE_CHECKING, Any

from hparams import Config, errors, overrides
from hparams.keys import Affects
from input_pipeline.source import Source
from input_pipeline.sources import digests
from input_pipeline.split_names import split_named
from tpu_utils import checkpoints, storage
from training.run import upgrade

if TYPE_CHECKING:
    from training.evaluation.metrics import Scores


def basis(config: Config, source: Source) -> str:
    """Hashes the evaluation setup: the examples, and the settings that affect their scores."""
    assert source.eval is not None
    # Defaults are left out, so that a new key does not change the hashes that runs have stored.
    settings = {
        name: overrides.get(config, name)
        for name in overrides.keys_affecting(Affects.EVALUATION)
        if overrides.get(config, name) != overrides.get(Config(), name)
    }
    settings["data.preprocessing"] = config.preprocessing
    settings["weights"] = config.scored_weights
    setup = (digests.fingerprint(source, source.eval), sorted(settings.items()))
    return hashlib.sha256(repr(setup).encode()).hexdigest()[:16]


def chooses_model(split_name: str) -> bool:
    """Whether this split may select the best checkpoint. A test split must stay independent."""
    return split_name == "minival" or split_named(split_name) == "validation"


def best_metric(config: Config, scores: Scores) -> str:
    """Returns the name of the metric by which checkpoints are ranked."""
    if config.eval.best_metric:
        return config.eval.best_metric
    if not config.data.multiclass:
        return "acc_top1"
    return "global_ap" if scores["mean_ap"] is None else "mean_ap"


def ranking_score(scores: Scores, metric: str) -> float:
    """Returns a value to rank by, where higher is better. Images trained on are excluded."""
    if scores.get("without_seen"):
        scores = scores["without_seen"]
    if scores[metric] is None:
        return -math.inf
    return -scores[metric] if metric == "loss" else scores[metric]


def read_scores_file(path: str) -> Any:
    """Reads a JSON file of scores, or returns None. A damaged one must not stop a run."""
    if not storage.exists(path):
        return None
    try:
        return storage.read_json(path)
    except ValueError:
        errors.warn(f"{path} is damaged, so it is ignored.", code="damaged_run_file")
        return None


class Archive:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._best_path = storage.join(folder, "best.json")
        self._all_bests_path = storage.join(folder, "bests.json")

    def best(self) -> Scores | None:
        """Returns the scores of the best checkpoint, whichever split they are from."""
        stored = read_scores_file(self._best_path)
        return upgrade.best_scores(stored) if stored else None

    def chosen(self) -> Scores | None:
        """Returns the scores of the best checkpoint, if they are from a validation split."""
        best = self.best()
        if best and chooses_model(best["split"]):
            return best
        return None

    def withdraw_choice(self) -> None:
        """Makes the last checkpoint the run's model, for a run that resumes without validation.

        The archived checkpoints stay, and compete again at the next evaluation.
        """
        storage.remove(self._best_path)

    def to_score_again(self, basis: str) -> list[str]:
        """Returns the archived checkpoints if the basis has changed, so they can compete on it."""
        best = self.best()
        if best and best["basis"] == basis:
            return []
        steps = checkpoints.steps(self.folder)
        prefixes = [checkpoints.prefix(self.folder, step) for step in steps]
        return [prefix for prefix in prefixes if not checkpoints.find_damage(prefix)]

    def offer(self, prefix: str, scores: Scores, basis: str, metric: str) -> None:
        """Archives the checkpoint if it is the best on its basis. In a tie the later step wins."""
        if scores[metric] is None:
            return

        def rank(candidate: Scores) -> tuple[float, int]:
            return ranking_score(candidate, metric), candidate["step"]

        current_best = self.best()
        best_by_basis = self._best_by_basis(current_best)
        previous = best_by_basis.get(basis)
        if previous is None or rank(scores) >= rank(previous):
            winner = {**scores, "basis": basis}
            if prefix != checkpoints.prefix(self.folder, winner["step"]):
                checkpoints.copy(prefix, self.folder)
        else:
            winner = previous
        best_by_basis[basis] = winner

        if winner != current_best:
            storage.write_json(self._all_bests_path, list(best_by_basis.values()))
            storage.write_json(self._best_path, winner)
            checkpoints.write_state_file(checkpoints.prefix(self.folder, winner["step"]))
        steps_to_keep = {best["step"] for best in best_by_basis.values()}
        if previous and previous["step"] not in steps_to_keep:
            checkpoints.remove(self.folder, previous["step"])

    def _best_by_basis(self, current_best: Scores | None) -> dict[str | None, Scores]:
        best_by_basis = {}
        if current_best:  # bests.json may be missing or damaged.
            best_by_basis[current_best["basis"]] = current_best
        for stored in read_scores_file(self._all_bests_path) or []:
            best = upgrade.best_scores(stored)
            best_by_basis[best["basis"]] = best
        return best_by_basis
