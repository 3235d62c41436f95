"""What the tests of jobs share."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conftest import tputrain
from tests.tputrain.jobs.tpu_api import PROJECT, REAL_GCLOUD, ZONE, wait_until

# A call of the real gcloud costs seconds, so most scenarios meet it only among the slow tests.
real_gcloud = pytest.mark.parametrize("cloud", [REAL_GCLOUD], indirect=True)
either_gcloud = pytest.mark.parametrize(
    "cloud", ["stand-in", pytest.param(REAL_GCLOUD, marks=pytest.mark.slow)], indirect=True
)


@pytest.fixture
def flags(gcs, cloud):
    return {
        "name": "cats",
        "tpu_type": "v4-8",
        "tpu_zone": ZONE,
        "gcp_project": PROJECT,
        "data_dir": gcs.url("data"),
        "model_dir": gcs.url("run"),
        "poll_seconds": 0.3,
        "preflight": False,
    }


@pytest.fixture
def background():
    """Runs something beside the test, which then waits for its `result()`."""
    with ThreadPoolExecutor() as pool:
        yield pool.submit


def job(action, **flags):
    return tputrain("job", action, **{"name": "cats", **flags})


def submit_unwatched(flags, **more):
    """Submits a job without supervising it, and returns its TPU's name."""
    (name,) = job("submit", **flags | more, watch=False).json["tpus"]
    return name


def request_of(cloud, flags):
    """The body that gcloud sends for the command of a dry run."""
    plan = job("submit", **flags, dry_run=True).json
    for script in ("startup", "shutdown"):
        (cloud.folder / f"{script}.sh").write_text(plan[f"{script}_script"])
    cloud.boots = False
    subprocess.run(plan["commands"]["start"], cwd=cloud.folder, check=True)
    (body,) = cloud.created
    return body


def code_state_reason(outcome):
    """The command's exit code, and the job's state and reason."""
    result = json.loads(outcome.out)
    return outcome.code, result["state"], result["reason"]


def wait_for_run(cloud, number=1):
    """Waits until the trainer has started `number` times, and returns the TPU's name."""
    wait_until(lambda: len(cloud.calls("tputrain")) >= number)
    return next(iter(cloud.nodes | cloud.instances))


def preempt(cloud, *runs):
    for number in runs:
        cloud.preempt(wait_for_run(cloud, number))
