"""A run's best checkpoints on validation: one for each way in which it has been scored.

Scores compare only if they have the same `basis`: the same examples, view, weights and metric.
`bests.json` holds the winner of every basis. `best.json` holds that of the latest, which is the
run's model; without that file, the last checkpoint is.
"""

from __future__ import annotations

import hashlib
import math
from typing import TYPE_CHECKING

from hparams import Config, overrides
from hparams.keys import Affects
from input_pipeline.source import Source
from input_pipeline.sources import digests
from input_pipeline.split_names import split_named
from tpu_utils import checkpoints, storage
from training.run import result_files

if TYPE_CHECKING:
    from training.evaluation.metrics import Scores


def basis(config: Config, source: Source) -> str:
    """A digest of the evaluation setup: the examples, and the settings that affect their scores."""
    assert source.eval is not None
    # Defaults are left out, so that a new key does not change the digests that runs have stored.
    settings = {
        name: overrides.get(config, name)
        for name in overrides.keys_affecting(Affects.EVALUATION)
        if overrides.get(config, name) != overrides.get(Config(), name)
    }
    settings |= {"data.preprocessing": config.preprocessing, "weights": config.scored_weights}
    parts = digests.fingerprint(source, source.eval), sorted(settings.items())
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def chooses_model(split_name: str) -> bool:
    """Only a validation split does. A test split that chose would no longer test."""
    return split_name == "minival" or split_named(split_name) == "validation"


def best_metric(config: Config, scores: Scores) -> str:
    if config.eval.best_metric:
        return config.eval.best_metric
    if not config.data.multiclass:
        return "acc_top1"
    return "global_ap" if scores["mean_ap"] is None else "mean_ap"


def merit(scores: Scores, metric: str) -> float:
    """Higher is better, by any metric. Images that the model was trained on have no say."""
    scores = scores.get("without_seen") or scores
    if scores[metric] is None:
        return -math.inf
    return -scores[metric] if metric == "loss" else scores[metric]


class Archive:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._best_path = storage.join(folder, "best.json")
        self._all_path = storage.join(folder, "bests.json")

    def best(self) -> Scores | None:
        return result_files.read(self._best_path)

    def chosen(self) -> Scores | None:
        """The scores of the run's model, if validation chose it."""
        best = self.best()
        return best if best and chooses_model(best["split"]) else None

    def withdraw_choice(self) -> None:
        """For a run that trains on without validation, which then has no say. The checkpoints
        stay, and compete again if it is evaluated again."""
        storage.remove(self._best_path)

    def to_score_again(self, basis: str) -> list[str]:
        """Where the basis is new, the earlier winners, which must compete on it too."""
        if (self.best() or {}).get("basis") == basis:
            return []
        kept = (checkpoints.prefix(self.folder, step) for step in checkpoints.steps(self.folder))
        return [prefix for prefix in kept if not checkpoints.damage(prefix)]

    def offer(self, prefix: str, scores: Scores, basis: str, metric: str) -> None:
        """Keeps the checkpoint if it is the best on its basis. A tie goes to the later one."""
        if scores[metric] is None:
            return
        best = self.best()
        known = [*filter(None, [best]), *(result_files.read(self._all_path) or [])]
        winners = {each.get("basis"): each for each in known}
        rival = winners.get(basis)
        winner = winners[basis] = max(
            filter(None, [{**scores, "basis": basis}, rival]),
            key=lambda each: (merit(each, metric), each["step"]),
        )
        kept = checkpoints.prefix(self.folder, winner["step"])
        if winner is not rival and prefix != kept:
            checkpoints.copy(prefix, self.folder)
        if winner != best:
            storage.write_json(self._all_path, list(winners.values()))
            storage.write_json(self._best_path, winner)
            checkpoints.point_at(kept)
        if rival and all(each["step"] != rival["step"] for each in winners.values()):
            checkpoints.remove(self.folder, rival["step"])
