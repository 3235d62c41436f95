"""`tputrain search`."""

import contextlib
import io
import logging
import math
import shlex
import signal
import threading
import time
from collections.abc import Iterator

from hparams import auto
from hparams.errors import Error, UserError, warn
from hparams.overrides import Overrides
from hparams.resolve import Choices
from input_pipeline.sources import identity
from tpu_utils import access, devices, storage
from tpu_utils.claim import claimed
from tputrain.api.base import as_list
from tputrain.api.requests import Evaluate, Export, Search, TakesOverrides
from tputrain.api.results import Scores, SearchCandidate, SearchedRun
from tputrain.commands.common import early_checks, settings
from tputrain.commands.common.flag_checks import required, warn_unused
from tputrain.commands.common.text_tables import format_table
from tputrain.data import outputs
from tputrain.model_search import comparison, durations, table, tasks
from tputrain.model_search.budget import Budget
from tputrain.model_search.candidates import FINISHED, Backbone, Data, Limits
from tputrain.model_search.folder import SearchFolder
from tputrain.model_search.runner import Runner
from tputrain.model_search.schedule import Schedule
from tputrain.model_search.standings import Standings
from tputrain.model_search.worker import OutOfTime, Worker
from training.evaluation.summary import full_summary
from training.run.folder import Run

_log = logging.getLogger(__name__)
_RECOMMENDED_WEIGHTS = (auto.SUGGESTED_WEIGHTS, auto.SUGGESTED_STUDENT)
_SMALL_ARCHITECTURE = "mobilenetv3-small"  # Without weights, it competes with the default one.
_MIN_PHOTO_SIDE = 65
_START_AND_EXIT_SECONDS = 3  # Python's own, which `run` cannot time.
_METRIC_NAMES = {
    comparison.TOP_1: "top-1",
    comparison.BALANCED: "balanced",
    comparison.SAMPLE_F1: "F1",
}
# What --hparam_str may not set.
_OWN_KEYS = (
    "data.data_dir",
    "data.unlabelled_dir",
    "model.model_name",
    "train.ft_init_ckpt",
    "train.teacher",
    "train.probe",
    "train.epochs",
    "train.min_steps",
    "train.max_steps",
    "eval.isize",
    "eval.split",
    "eval.every_steps",
)


def run(request: Search) -> SearchedRun:
    start = time.monotonic()
    time_limit = durations.parse(request.time_limit)
    model_run = Run(required(request, "model_dir"))
    required(request, "data_dir")
    user = settings.user_overrides(request)
    _check_flags(request)
    _check_paths(request, user, model_run)
    if not request.init_from:
        _log.info("%s", _offer_of_weights(_command_with_weights(request)))

    deadline = start + time_limit - _START_AND_EXIT_SECONDS
    with (
        _interrupted_by_sigterm(),
        claimed(model_run.folder),
        contextlib.closing(Worker(deadline, io.StringIO(), request.verbose)) as worker,
    ):
        try:
            return _search(request, user, SearchFolder(model_run), worker, start)
        except OutOfTime:
            raise _time_limit_error(request) from None
        finally:
            worker.log.close()


def _search(
    request: Search, user: Overrides, folder: SearchFolder, worker: Worker, start: float
) -> SearchedRun:
    _log.info("Reading the data, and measuring the models' speed.")
    for location in _locations(request):
        worker.call(tasks.check_weights, location)
    limits = Limits(request.max_size_mb, request.max_latency_ms)
    unlabelled = None
    if request.unlabelled_dir and _may_distil(request):
        unlabelled_dir = storage.absolute(request.unlabelled_dir)
        unlabelled = worker.call(tasks.describe_unlabelled, unlabelled_dir)
    user = worker.call(_with_converted_images, user, folder.run)
    data = worker.call(tasks.describe_data, Choices(user=user))
    metric = _metric(user, data)
    backbones = _backbones(request, user, data, worker)

    folder.begin(_setup_id(user, data))
    worker.log = open(folder.log_path, "a", encoding="utf-8")  # noqa: SIM115 (`run` closes it)
    runner = Runner(request, user, backbones, metric, folder, worker)
    standings = Standings(folder.trials, runner.scores, backbones, unlabelled, limits)
    budget = Budget(standings, data, bool(request.export_dir), worker.seconds_left)
    schedule = Schedule(runner, standings, budget, data)
    schedule.run()
    winner = standings.winner
    if winner is None:
        raise _why_no_winner(request, schedule, standings)

    runner.keep(winner.trial)
    worker.call(_remove_unused_shards, folder.run)
    scores = _score_winner(request, data, worker)
    export_path = _export_winner(request, worker)
    return SearchedRun(
        model_dir=folder.run.folder,
        winner=winner.candidate.name,
        metric=metric,
        candidates=table.rows(standings, winner),
        eval=scores,
        trained_on_all=winner.trial.has_full_run,
        is_complete=not schedule.lacked_time,
        seconds=round(time.monotonic() - start, 1),
        export_path=export_path,
        suggested_command=None if request.init_from else _command_with_weights(request),
    )


# Checks that need no TensorFlow.


def _check_flags(request: Search) -> None:
    for name in ("max_size_mb", "max_latency_ms"):
        value = getattr(request, name)
        if value is not None and not 0 < value < math.inf:
            raise UserError(f"--{name}={value:g} must be above 0.", code="bad_flag_value")
    if request.data_dir == "null":
        raise UserError(
            "`search` compares models on real images, and --data_dir=null has none. Name yours.",
            code="bad_flag_value",
        )
    if not _may_distil(request):
        warn_unused(request, "unlabelled_dir")
    for name in settings.user_overrides(request.copy_as(TakesOverrides)):
        if name in _OWN_KEYS:
            raise UserError(
                f"`search` sets {name} itself. Take it out of --hparam_str, or use `tputrain "
                "train`.",
                code="conflicting_flags",
            )
    if not devices.find(request.engine, use_tpu=False).is_alone:
        raise UserError(
            "TF_CONFIG lists several workers, but `search` runs on one machine. Unset TF_CONFIG.",
            code="search_needs_one_machine",
        )


def _check_paths(request: Search, user: Overrides, model_run: Run) -> None:
    if storage.is_remote(model_run.folder):
        raise UserError(
            f"`search` needs a local --model_dir, not {model_run.folder}. Copy the folder to the "
            "bucket afterwards.",
            code="search_needs_local_folder",
        )
    outputs.check_run_folder(model_run.folder)
    access.check(model_run.folder, write=True)
    SearchFolder(model_run)  # Refuses a folder with other work in it.
    early_checks.check_training(Choices(user=user))
    for location in _locations(request):
        early_checks.check_weights(location)
        if outputs.is_inside(location, model_run.folder):
            raise UserError(
                f"The winner would replace --init_from={location}. Choose another --model_dir.",
                code="would_overwrite",
            )
    if request.export_dir:
        early_checks.check_destination(request.export_dir, request.export_format)


def _locations(request: Search) -> list[str]:
    return [storage.absolute(location) for location in as_list(request.init_from)]


def _may_distil(request: Search) -> bool:
    return bool(request.init_from and (request.max_size_mb or request.max_latency_ms))


# Before the candidates.


def _with_converted_images(user: Overrides, model_run: Run) -> Overrides:
    """Runs in the worker, as the next function does."""
    from tputrain.commands.common import image_folders

    return image_folders.for_search(user, model_run)


def _remove_unused_shards(model_run: Run) -> None:
    from tputrain.commands.common.run_shards import RunShards

    RunShards(model_run).remove_unused()


def _metric(user: Overrides, data: Data) -> str:
    allowed = [] if data.is_multi_label else [comparison.TOP_1, comparison.BALANCED]
    metric = user.get("eval.best_metric")
    if metric is None:
        return comparison.SAMPLE_F1 if data.is_multi_label else comparison.TOP_1
    if metric not in allowed:
        raise UserError(
            f"`search` cannot choose by {metric}. Take eval.best_metric out of --hparam_str. For "
            f"single-label data it may be {comparison.TOP_1} or {comparison.BALANCED}.",
            code="bad_config_value",
        )
    return metric


def _backbones(request: Search, user: Overrides, data: Data, worker: Worker) -> list[Backbone]:
    if request.init_from:
        all_choices = [
            Choices("probe", {**user, "train.ft_init_ckpt": location})
            for location in dict.fromkeys(_locations(request))
        ]
    else:
        all_choices = [Choices("auto", user)]
        if data.image_side >= _MIN_PHOTO_SIDE:
            all_choices.append(Choices("auto", {**user, "model.model_name": _SMALL_ARCHITECTURE}))
    return [worker.call(tasks.describe_backbone, each, request.engine) for each in all_choices]


def _setup_id(user: Overrides, data: Data) -> str:
    """Hashes what every candidate depends on. The data may move."""
    others = sorted((name, value) for name, value in user.items() if name != "data.data_dir")
    return identity.short_hash([repr((data.id, others)).encode()])


# After the candidates.


def _score_winner(request: Search, data: Data, worker: Worker) -> Scores | None:
    if data.final_split is None:
        warn(
            "The data has no validation or test split, so the winner has no score on images that "
            "took no part in choosing it. Use `tputrain eval` with a --data_dir of other images.",
            code="no_eval_split",
        )
        return None
    _log.info("Scoring the winner on the %s split.", data.final_split)
    scoring = Evaluate(
        model_dir=request.model_dir, split=data.final_split, engine=request.engine, use_tpu=False
    )
    return worker.run(scoring)


def _export_winner(request: Search, worker: Worker) -> str | None:
    if not request.export_dir:
        return None
    _log.info("Exporting the winner.")
    exporting = Export(
        model_dir=request.model_dir,
        export_dir=request.export_dir,
        export_format=request.export_format,
        engine=request.engine,
    )
    return worker.run(exporting).export_path


def _why_no_winner(request: Search, schedule: Schedule, standings: Standings) -> Error:
    if schedule.lacked_time:
        return _time_limit_error(request)
    if schedule.errors:
        return schedule.errors[0]
    smallest = min(backbone.num_bytes for backbone in standings.backbones.values())
    message = f"No model is within the limits. The smallest takes {smallest / 1e6:.3g} MB"
    models = [entry.model for entry in standings.finished.values()]
    models += standings.untrained_models.values()
    latencies = [model.latency_ms for model in models if model.latency_ms]
    if latencies:
        message += f", and the quickest that was measured takes {min(latencies):.3g} ms"
    return UserError(
        f"{message}. Raise --max_size_mb or --max_latency_ms, or add a smaller backbone with "
        "--init_from. `tputrain models` lists some.",
        code="no_model_within_limits",
    )


def _time_limit_error(request: Search) -> UserError:
    minutes = max(10, math.ceil(3 * durations.parse(request.time_limit) / 60))
    longer = request.copy_as(Search, time_limit=f"{minutes}m")
    return UserError(
        f"--time_limit={request.time_limit} was too short to train and score a model. A longer one "
        f"goes on from here:\n{_as_command(longer)}",
        code="time_limit_too_short",
    )


def _command_with_weights(request: Search) -> str:
    return _as_command(request.copy_as(Search, init_from=_RECOMMENDED_WEIGHTS))


def _offer_of_weights(command: str) -> str:
    return (
        "Without --init_from, models are trained from scratch. Pretrained backbones usually do "
        f"much better. This command downloads two under the Apache-2.0 licence (98 MB):\n{command}"
    )


def _as_command(request: Search) -> str:
    return shlex.join(["tputrain", *request.command_line()])


@contextlib.contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    """Treats SIGTERM as Ctrl-C, which lets the candidate in progress write a checkpoint."""
    if threading.current_thread() is not threading.main_thread():  # Only it may set handlers.
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def describe(searched: SearchedRun) -> str:
    lines = [
        _describe_candidates(searched),
        "These scores are on held-out training images. The gap to the winner is on the images that "
        "both were scored on, with its standard error.",
        "",
        f"The winner (*) is the run in {searched.model_dir}.",
    ]
    if not searched.trained_on_all:
        lines.append("It was trained on only four fifths of the training images.")
    if searched.eval:
        lines.append("On images that took no part in choosing it:")
        lines.append(full_summary(searched.eval.to_json()))
    if searched.export_path:
        lines.append(f"Exported to {searched.export_path}")
    if not searched.is_complete:
        lines.append("There was no time for everything. With a longer --time_limit, it goes on.")
    if searched.suggested_command:
        lines.append(_offer_of_weights(searched.suggested_command))
    return "\n".join(lines)


def _describe_candidates(searched: SearchedRun) -> str:
    metric = _METRIC_NAMES[searched.metric]
    settings_header = ["  model", "method", "epochs", "px", "head", "crops"]
    scores_header = [metric, "95% interval", "images", "gap"]
    rows = [[*settings_header, *scores_header, "seconds", "MB", "ms", ""]]
    for candidate in searched.candidates:
        is_winner = candidate.name == searched.winner
        chosen = candidate.settings
        row = [
            f"* {chosen.model_name}" if is_winner else f"  {chosen.model_name}",
            chosen.method,
            str(chosen.epochs or "-"),
            str(chosen.image_size),
            chosen.head or "-",
            {True: "no", False: "yes", None: "-"}[chosen.whole_image],
            *_score_cells(candidate, is_winner),
            f"{candidate.seconds:.0f}",
            f"{candidate.size_mb:.1f}",
            "-" if candidate.latency_ms is None else f"{candidate.latency_ms:.1f}",
            "" if candidate.status == FINISHED else candidate.status.replace("_", " "),
        ]
        rows.append(row)
    return format_table(rows)


def _score_cells(candidate: SearchCandidate, is_winner: bool) -> list[str]:
    if candidate.interval is None:
        return ["-"] * 4
    low, high = candidate.interval
    gap = f"{candidate.difference:+.1%} ± {candidate.standard_error:.1%}"
    return [
        f"{candidate.score:.1%}",
        f"{low:.1%} to {high:.1%}",
        f"{candidate.num_examples:,}",
        "" if is_winner else gap,
    ]
