"""One live writer to a folder, locally and in a bucket."""

# ruff: noqa: F811
import errno
import fcntl
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hparams.errors import UserError
from tests.cloud_storage import gcs  # noqa: F401
from tests.conftest import ROOT, raises
from tpu_utils import claim

ELSEWHERE = json.dumps({"host": "vm-2", "pid": 1, "since": "noon", "machine": "vm-2"}).encode()
HOLDER = """
import sys
from tpu_utils import claim
with claim.claimed(sys.argv[1]):
    print("tensorflow" in sys.modules, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def quick_heartbeat(monkeypatch):
    monkeypatch.setattr(claim, "_HEARTBEAT_SECONDS", 0.05)


@pytest.fixture(params=["local", "gs"])
def place(request, tmp_path):
    """A folder that does not exist yet, and a function that gives its files."""
    if request.param == "local":
        folder = tmp_path / "runs" / "first"
        return str(folder), lambda: {path.name: path.read_bytes() for path in folder.iterdir()}
    server = request.getfixturevalue("gcs")
    return server.url("run"), lambda: dict(server.objects)


def test_a_second_holder_is_refused_and_changes_nothing(place):
    folder, files = place
    with claim.claimed(folder) as first:
        before = files()
        with raises("folder_in_use") as raised, claim.claimed(folder):
            pass
        assert str(os.getpid()) in str(raised.value)
        assert files() == before != {}
        first.check()
    assert files() == {}
    with claim.claimed(folder) as second:
        second.check()


def test_a_killed_holder_does_not_block(place, monkeypatch):
    folder, files = place
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, folder], cwd=ROOT, **pipes) as holder:
        assert holder.stdout.readline() == b"False\n"
        holder.kill()
    assert files()
    monkeypatch.setattr(claim.time, "sleep", lambda _: pytest.fail("waited for the lease"))
    with claim.claimed(folder) as successor:
        successor.check()
    assert files() == {}


def test_one_of_many_contenders_wins(place):
    folder, _ = place
    everyone_tried = threading.Barrier(4, timeout=60)

    def contend(_):
        try:
            with claim.claimed(folder):
                everyone_tried.wait()
                return True
        except UserError:
            everyone_tried.wait()
            return False

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(contend, range(4))) == 1


def test_a_mistake_leaves_no_new_folder_and_loses_no_file(tmp_path):
    with pytest.raises(UserError), claim.claimed(str(tmp_path / "runs" / "first")):
        raise UserError("bad flag", code="bad_flag_value")
    assert os.listdir(tmp_path) == []
    with pytest.raises(UserError), claim.claimed(str(tmp_path / "run")):
        (tmp_path / "run" / "config.yaml").touch()
        raise UserError("bad record", code="bad_label")
    assert os.listdir(tmp_path / "run") == ["config.yaml"]


def test_a_plain_flock_excludes_and_is_excluded(tmp_path):
    """That is how earlier versions hold a folder."""
    with open(tmp_path / claim.NAME, "a+b", buffering=0) as theirs:
        fcntl.flock(theirs, fcntl.LOCK_EX)
        theirs.write(ELSEWHERE)
        with raises("folder_in_use") as raised, claim.claimed(str(tmp_path)):
            pass
        assert "vm-2" in str(raised.value)
    with claim.claimed(str(tmp_path)), open(tmp_path / claim.NAME, "a+b") as theirs:
        assert json.loads((tmp_path / claim.NAME).read_bytes())["pid"] == os.getpid()
        with pytest.raises(BlockingIOError):
            fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_works_and_warns(tmp_path, monkeypatch, warned, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    (tmp_path / claim.NAME).write_bytes(ELSEWHERE)  # A dead holder's.
    with claim.claimed(str(tmp_path)):
        assert warned == ["no_file_locks"]
    assert os.listdir(tmp_path) == []


def test_a_lock_that_cannot_be_opened_is_an_error(tmp_path):
    (tmp_path / claim.NAME).mkdir()
    with pytest.raises(IsADirectoryError), claim.claimed(str(tmp_path)):
        pytest.fail("went on without the lock")


def test_a_file_cannot_be_claimed(tmp_path):
    (tmp_path / "file").touch()
    with raises("not_a_folder"), claim.claimed(str(tmp_path / "file")):
        pass


@pytest.mark.parametrize("left", [ELSEWHERE, b"", b"[1]"], ids=["complete", "empty", "foreign"])
def test_a_lease_that_is_not_renewed_expires(gcs, monkeypatch, left):
    monkeypatch.setattr(claim, "_LEASE_SECONDS", 0.1)
    gcs.put("run/.claim", left)
    with claim.claimed(gcs.url("run")):
        assert json.loads(gcs.objects["run/.claim"])["pid"] == os.getpid()


def test_a_holder_whose_claim_was_taken_stops_and_leaves_it(gcs):
    with claim.claimed(gcs.url("run")) as held:
        gcs.put("run/.claim", ELSEWHERE)
        with raises("folder_taken_over"):
            held.check()
    assert gcs.objects == {"run/.claim": ELSEWHERE}


def test_a_lost_reply_does_not_lose_the_claim(gcs):
    gcs.fail("POST", after_effect=True)
    with claim.claimed(gcs.url("run")) as held:
        held.check()
    assert gcs.failures == 1
    assert gcs.objects == {}
