"""A run's best checkpoints on the validation split, which are kept in `archive/`.

Two scores are comparable only if they have the same evaluation setup: the same examples,
preprocessing, kind of weights (EMA or raw) and metric. `basis` is the hash of an evaluation setup.

`bests.json` holds the best scores of every setup. `best.json` holds those of the most recent setup,
and that checkpoint is the run's model. Without `best.json`, the run's model is its last checkpoint.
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

_BEST_FILE = "best.json"
_ALL_BESTS_FILE = "bests.json"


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


def read_scores_file(path: str, if_damaged: str) -> Any:
    """Reads a JSON file of scores. Returns None if it is missing or damaged.

    A damaged file must not stop a run, so it gives a warning. `if_damaged` is the sentence of that
    warning that tells the user what follows.
    """
    if not storage.exists(path):
        return None
    try:
        return storage.read_json(path)
    except ValueError:
        errors.warn(f"{path} is damaged, so it is ignored. {if_damaged}", code="damaged_run_file")
        return None


def is_own_file(name: str) -> bool:
    """Whether an archive writes files of that name."""
    return name in (_BEST_FILE, _ALL_BESTS_FILE) or checkpoints.is_own_file(name)


class Archive:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._best_path = storage.join(folder, _BEST_FILE)
        self._all_bests_path = storage.join(folder, _ALL_BESTS_FILE)

    def best(self) -> Scores | None:
        """Returns the scores of the best checkpoint, whichever split they are from."""
        stored = read_scores_file(
            self._best_path,
            if_damaged="The run's model is its last checkpoint, until training evaluates again.",
        )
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

    def clear(self) -> None:
        """Removes the archive's own files. The user may have a folder of the same name."""
        self.withdraw_choice()
        storage.remove(self._all_bests_path)  # It must never name a checkpoint that is gone.
        for step in checkpoints.steps(self.folder):
            checkpoints.remove(self.folder, step)
        for name in filter(is_own_file, storage.names_in(self.folder)):
            storage.remove(storage.join(self.folder, name))

    def to_score_again(self, basis: str) -> list[str]:
        """Returns the archived checkpoints if the evaluation setup has changed, and else none."""
        best = self.best()
        if best and best["basis"] == basis:
            return []
        steps = checkpoints.steps(self.folder)
        prefixes = [checkpoints.prefix(self.folder, step) for step in steps]
        return [prefix for prefix in prefixes if not checkpoints.find_damage(prefix)]

    def update_best(self, prefix: str, scores: Scores, basis: str, metric: str) -> None:
        """Archives the checkpoint if it is the best for the evaluation setup `basis`.

        Either way, the best checkpoint for this setup becomes the run's model. In a tie the later
        step wins. The checkpoint that is beaten is deleted from the archive, unless it is the best
        for another setup. Nothing changes if `metric` was not computed.
        """
        if scores[metric] is None:
            return

        def rank(candidate: Scores) -> tuple[float, int]:
            return ranking_score(candidate, metric), candidate["step"]

        current_best = self.best()
        best_by_basis = self._best_by_basis(current_best)
        old_best_for_basis = best_by_basis.get(basis)
        if old_best_for_basis is None or rank(scores) >= rank(old_best_for_basis):
            winner = {**scores, "basis": basis}
            if prefix != checkpoints.prefix(self.folder, winner["step"]):
                checkpoints.copy(prefix, self.folder)
        else:
            winner = old_best_for_basis
        best_by_basis[basis] = winner

        if winner != current_best:
            storage.write_json(self._all_bests_path, list(best_by_basis.values()))
            storage.write_json(self._best_path, winner)
            checkpoints.write_state_file(checkpoints.prefix(self.folder, winner["step"]))
        steps_to_keep = {best["step"] for best in best_by_basis.values()}
        if old_best_for_basis and old_best_for_basis["step"] not in steps_to_keep:
            checkpoints.remove(self.folder, old_best_for_basis["step"])

    def _best_by_basis(self, current_best: Scores | None) -> dict[str | None, Scores]:
        best_by_basis = {}
        if current_best:  # bests.json may be missing or damaged.
            best_by_basis[current_best["basis"]] = current_best
        stored_bests = read_scores_file(
            self._all_bests_path,
            if_damaged="Only the best scores for earlier evaluation setups are lost.",
        )
        for stored in stored_bests or []:
            best = upgrade.best_scores(stored)
            best_by_basis[best["basis"]] = best
        return best_by_basis
