"""Runs the checking and writing tasks on Apache Beam, for --beam_options.

Tasks and results are files in a work folder, so the pipeline's graph holds only their number.

A process of its own, the driver, runs the pipeline. When one of its workers is killed, FnApiRunner
neither retries nor fails, but waits for ever. A driver can be ended, and started again for the
tasks that have no result.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import importlib.metadata
import itertools
import logging
import os
import pickle
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.compute as pc

from hparams import urls
from hparams.errors import Failure, UserError
from tpu_utils import storage, wheels
from tpu_utils.hub import is_hub
from tputrain.api.base import as_list
from tputrain.api.requests import Convert
from tputrain.data.convert import downloads, inputs, table, target
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.inputs import Inputs
from tputrain.data.convert.stores import Folder
from tputrain.data.convert.table import Listing
from tputrain.data.convert.tasks import Result, Task

_log = logging.getLogger(__name__)
_INSTALL = "Run pip install '.[beam]' in tputrain's folder."
_DRIVER = f"import {__name__} as beam; beam.drive()"
_LOCAL_ATTEMPTS = 4  # As many as Dataflow makes by itself.
_CANCEL_SECONDS = 60
_PARALLEL_FILES = 16
_PACKED_SUFFIXES = (".parquet", ".npz", ".tar", ".tgz", ".gz")
_DIRECT_RUNNERS = ("DirectRunner", "SwitchingDirectRunner", "TestDirectRunner")  # Download Prism.
# Workers get this machine's versions of these, which decide the records' bytes and the pickles.
_WORKER_PACKAGES = ("boto3", "imagecodecs", "numpy", "Pillow", "pillow-heif", "pyarrow", "tifffile")


@dataclasses.dataclass(frozen=True)
class Runner:
    """A `tasks.Runner`. Each call is one Beam job."""

    flags: list[str]
    temp_location: str | None = None  # Only of a runner whose workers are on other machines.
    sends_package: bool = False

    @contextlib.contextmanager
    def __call__(
        self, function: Callable[[Task], Result], tasks: Iterable[Task], num_images: int
    ) -> Iterator[Iterator[Result]]:
        with (
            tempfile.TemporaryDirectory(prefix="tputrain-beam-") as scratch,
            _work_folder(self.temp_location or scratch) as work,
        ):
            num_tasks = _store_tasks(work, function, tasks)
            # The user's flags come last, and so win.
            flags = package_flags(scratch) + self.flags if self.sends_package else self.flags
            job = _Job(work, num_tasks, flags, bool(self.temp_location), scratch)
            with contextlib.closing(_results(job)) as results:
                yield results


def runner(request: Convert) -> Runner:
    """Checks the flags, and that the workers can reach what the command names."""
    logging.disable(logging.WARNING)  # On import, Beam warns of connectors that are not used here.
    try:
        from apache_beam.options import pipeline_options
    except ImportError:
        raise UserError(
            f"--beam_options needs the extra `beam`. {_INSTALL}", code="missing_extra"
        ) from None
    finally:
        logging.disable(logging.NOTSET)

    flags, given = _parsed(request.beam_options or "")
    name = type(_beam_runner(given.runner or "DirectRunner")).__name__
    if name in _DIRECT_RUNNERS:
        name = "FnApiRunner"
        flags.append(f"--runner={name}")
    paths = [inputs.with_split(value)[1] for value in as_list(request.input)]
    if name in pipeline_options.StandardOptions.LOCAL_RUNNERS:
        result = Runner(flags)
    else:
        _check_buckets(name, paths, str(request.data_dir), given.temp_location)
        own_packages = (
            given.sdk_container_image,
            given.worker_harness_container_image,
            given.environment_config,
            given.environment_options,
            given.extra_packages,
            given.setup_file,
        )
        result = Runner(flags, storage.absolute(given.temp_location), not any(own_packages))
    _validate(flags)
    for path in paths:
        if downloads.is_url(path) or _is_file(path):
            raise _packed(urls.redact(path))
    return result


def check_opened(opened: Inputs) -> None:
    """Spares unpacking a folder of shards, which `check_listed` would refuse afterwards."""
    has_shards = any(file.name.lower().endswith(_PACKED_SUFFIXES) for file in opened.others)
    if has_shards and not len(opened.images):
        raise _packed(opened.path)


def check_listed(listed: Listing, opened: Inputs) -> None:
    for store in table.values(pc.unique(listed.table["store"]).drop_null()):
        if not isinstance(opened.stores.all[store], Folder):
            raise _packed(opened.path)


def package_flags(folder: str) -> list[str]:
    """Writes what installs tputrain on the workers into a folder, and returns the flags for it."""
    wheel = Path(folder, wheels.WHEEL)
    wheel.write_bytes(wheels.wheel())
    # The wheel does not require TensorFlow, through which the workers read gs://.
    lines = [f"tensorflow=={_version('tensorflow', 'tensorflow-cpu', 'tensorflow-tpu')}"]
    lines += [f"{name}=={_version(name)}" for name in _WORKER_PACKAGES if _version(name)]
    requirements = Path(folder, "requirements.txt")
    requirements.write_text("\n".join(lines) + "\n", encoding="utf-8")
    # Without `skip`, Beam would download all of these here, and upload them for each job.
    return [
        f"--extra_package={wheel}",
        f"--requirements_file={requirements}",
        "--requirements_cache=skip",
    ]


def _version(*distributions: str) -> str | None:
    """Of the first of these that is installed."""
    for name in distributions:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name)
    return None


def _parsed(text: str) -> tuple[list[str], argparse.Namespace]:
    """Beam itself only logs a flag that it does not know, and goes on without it."""
    from apache_beam.options.pipeline_options import PipelineOptions

    parsers: list[Any] = []
    PipelineOptions([]).get_all_options(add_extra_args_fn=parsers.append)
    [parser] = parsers
    parser.exit_on_error = False
    try:
        flags = shlex.split(text)
        if {"-h", "--help"}.intersection(flags):
            raise _bad_options("Beam's documentation lists its flags, as pipeline options.")
        given, unknown = parser.parse_known_args(flags)
    except (ValueError, argparse.ArgumentError) as error:
        raise _bad_options(f"{error}.") from None
    if unknown:
        raise _bad_options(f"Beam does not know {shlex.join(unknown)}.")
    return flags, given


def _beam_runner(name: str) -> Any:
    from apache_beam.runners import create_runner

    try:
        return create_runner(name)
    except (ValueError, AttributeError, ImportError) as error:
        if isinstance(error, ImportError) and "dataflow" in name.lower():
            raise UserError(f"{error}. {_INSTALL}", code="missing_extra") from None
        raise _bad_options(str(error)) from None


def _validate(flags: list[str]) -> None:
    """Makes Beam's own checks, such as for Dataflow's --project, before the images are listed."""
    from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions
    from apache_beam.options.pipeline_options_validator import PipelineOptionsValidator

    options = PipelineOptions(flags, dry_run=True)  # Or it would ask Google about the bucket.
    chosen = _beam_runner(options.view_as(StandardOptions).runner)
    problems = PipelineOptionsValidator(options, chosen).validate()
    if problems:
        raise _bad_options(" ".join(problems))


def _bad_options(cause: str) -> UserError:
    return UserError(f"--beam_options: {cause}", code="bad_beam_options")


def _check_buckets(name: str, paths: list[str], data_dir: str, temp_location: str | None) -> None:
    for path in paths:
        if not path.startswith("gs://"):
            raise _unreachable(
                f"The workers of {name} cannot reach {urls.redact(path)}. Copy the images to a "
                "folder on gs://, and give that as --input."
            )
    if data_dir and not data_dir.startswith(("gs://", "s3://")):
        raise _unreachable(
            f"The workers of {name} cannot write to {data_dir}. Give a --data_dir in a bucket."
        )
    if not (temp_location or "").startswith("gs://"):
        raise _bad_options(
            f"{name} needs --temp_location=gs://BUCKET/FOLDER, where its workers get their tasks."
        )


def _is_file(path: str) -> bool:
    if is_hub(path) or path.startswith("s3://"):  # Opening these will tell.
        return False
    path = storage.absolute(path)
    return storage.exists(path) and not storage.is_folder(path)


def _packed(path: str) -> UserError:
    return _unreachable(
        f"Beam's workers read only image files in a folder. The images of {path} are in an "
        "archive, in arrays or in shards, which only this process unpacks. Unpack them first."
    )


def _unreachable(cause: str) -> UserError:
    reading = Reading("To convert on this machine, without Beam", beam_options=None)
    return AmbiguousInput(cause, reading, code="unreachable_by_workers")


class _Job(NamedTuple):
    work: str
    num_tasks: int
    flags: list[str]
    is_remote: bool
    scratch: str  # A local folder.


class _Outcome(NamedTuple):
    """What a result's file holds."""

    result: Any = None
    error: Exception | None = None
    trace: str = ""


@contextlib.contextmanager
def _work_folder(parent: str) -> Iterator[str]:
    work = storage.join(parent, f"tputrain-{uuid.uuid4().hex}")
    try:
        yield work
    finally:
        folder = target.open_folder(work)
        with futures.ThreadPoolExecutor(_PARALLEL_FILES) as pool:
            list(pool.map(folder.delete, folder.checksums()))


def _store_tasks(work: str, function: Callable[[Task], Result], tasks: Iterable[Task]) -> int:
    """Returns their number. Only a few are in memory at a time."""
    folder = target.open_folder(work)
    contents = (pickle.dumps((function, task)) for task in tasks)
    count = 0
    with futures.ThreadPoolExecutor(_PARALLEL_FILES) as pool:
        while batch := list(itertools.islice(contents, _PARALLEL_FILES)):
            names = [f"task-{count + offset}" for offset in range(len(batch))]
            list(pool.map(folder.write, names, batch))
            count += len(batch)
    return count


def _results(job: _Job) -> Generator[Any, None, None]:
    """Yields the results in order, as they come."""
    if not job.num_tasks:
        return
    folder = target.open_folder(job.work)
    attempts = 1 if job.is_remote else _LOCAL_ATTEMPTS
    number = 0
    for attempt in range(attempts):
        if attempt:
            _log.info("One of Beam's workers was killed. Running the unfinished tasks again.")
        with contextlib.closing(_Driver(job)) as driver:
            while number < job.num_tasks:
                has_ended = driver.process.poll() is not None  # Asked first, to miss no result.
                content = folder.read(f"result-{number}")
                if content is not None:
                    yield _unpacked(content)
                    number += 1
                elif has_ended:
                    break
                else:
                    time.sleep(5 if job.is_remote else 0.05)
            exit_code = driver.process.wait()
        if number == job.num_tasks:
            return
        if job.is_remote or exit_code != -signal.SIGKILL:
            raise Failure(
                f"Beam's job ended with tasks undone. Its log ends:\n{driver.log_tail()}",
                code="beam_failed",
            )
    raise Failure(
        f"Beam's workers were killed {attempts} times, most likely for lack of memory. Free some, "
        "or lower --direct_num_workers, and run the command again. --verbose shows Beam's log.",
        code="worker_killed",
    )


def _unpacked(content: bytes) -> Any:
    outcome = pickle.loads(content)
    if outcome.error is not None:
        raise outcome.error from RuntimeError(f"In a worker of Beam:\n{outcome.trace}")
    return outcome.result


class _Driver:
    """The process that runs `drive`. It leads a process group, which holds its local workers."""

    def __init__(self, job: _Job) -> None:
        self._job = job
        self._last_lines: collections.deque[str] = collections.deque(maxlen=10)
        place = "remote" if job.is_remote else "local"
        environment = os.environ | {
            # The same modules as here, and none from the working folder.
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "PYTHONSAFEPATH": "1",
            "TMPDIR": job.scratch,  # Beam leaves folders behind.
        }
        self.process = subprocess.Popen(
            [sys.executable, "-c", _DRIVER, place, job.work, str(job.num_tasks), *job.flags],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def log_tail(self) -> str:
        return "\n".join(self._last_lines)

    def close(self) -> None:
        """Afterwards no local worker can write any more."""
        assert self.process.stdin
        self.process.stdin.close()
        try:
            if self._job.is_remote:
                self.process.wait(_CANCEL_SECONDS)
        except subprocess.TimeoutExpired:
            _log.info("Beam's job may still be running. Cancel it in its runner's console.")
        finally:
            # macOS refuses to signal a group whose processes have all ended.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self._reader.join(_CANCEL_SECONDS)  # The log ends with the last process that has it.

    def _read_log(self) -> None:
        assert self.process.stdout
        # A remote job's log says where to watch it, and how it fares.
        level = logging.INFO if self._job.is_remote else logging.DEBUG
        with self.process.stdout as lines:
            for line in lines:
                self._last_lines.append(urls.redact_text(line.rstrip()))
                _log.log(level, "%s", self._last_lines[-1])


def drive() -> None:
    """The driver's main function. It ends when its standard input closes, as by a killed parent."""
    import apache_beam as beam
    from apache_beam.options.pipeline_options import PipelineOptions

    place, work, num_tasks, *flags = sys.argv[1:]
    logging.basicConfig(level=logging.INFO)
    if place == "local":
        threading.excepthook = _end_after_error
        threading.Thread(target=_end_with_parent, daemon=True).start()

    pipeline = beam.Pipeline(options=PipelineOptions(flags))
    numbers = pipeline | beam.Create([int(num_tasks)]) | "Number" >> beam.FlatMap(_numbers)
    # Without the shuffle, a runner would fuse the steps, and give all tasks to one worker.
    _ = numbers | beam.Reshuffle() | "Run" >> beam.Map(_run_task, work)
    running = pipeline.run()
    if place == "remote":
        threading.Thread(target=_end_with_parent, args=[running], daemon=True).start()
    running.wait_until_finish()


def _end_after_error(error: threading.ExceptHookArgs) -> None:
    """A worker's death shows only as an error in the thread that started it."""
    traceback.print_exception(error.exc_value)
    os.killpg(0, signal.SIGKILL)


def _end_with_parent(remote_job: Any = None) -> None:
    os.read(0, 1)
    try:
        if remote_job is not None:
            remote_job.cancel()
    finally:
        os.killpg(0, signal.SIGKILL)


def _numbers(count: int) -> Iterable[int]:
    return range(count)


def _run_task(number: int, work: str) -> None:
    """Runs in a worker. An error is a result too: Beam would retry it, and keep only its text."""
    folder = target.open_folder(work)
    content = folder.read(f"task-{number}")
    if content is None or folder.read(f"result-{number}") is not None:
        return  # The conversion has been stopped, or an earlier attempt did this task.
    function, task = pickle.loads(content)
    try:
        outcome = _Outcome(function(task))
    except Exception as error:
        outcome = _Outcome(error=_portable(error), trace=traceback.format_exc())
    folder.write(f"result-{number}", pickle.dumps(outcome))


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:  # Some libraries' errors cannot be built again from their arguments.
        return RuntimeError(f"{type(error).__name__}: {error}")
