"""How JAX's hosts connect and disconnect, when one of them is late or exits early."""

import os
import socket
import subprocess
import sys

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.jax

# A stand-in for the `train` command, which needs no TensorFlow.
ACTION = """
import os, time
from hparams.errors import Interrupted, UserError
from tpu_utils import devices, jax_runtime
from tputrain.api.base import Result

def run(request):
    rank, address = int(os.environ["RANK"]), os.environ["JAX_COORDINATOR_BIND_ADDRESS"]
    jax_runtime.mesh(devices.Placement("jax", workers=2, rank=rank, chief_address=address))
    meet = lambda: jax_runtime.multihost_utils.sync_global_devices("test")
    exec(os.environ["WORK"])
    return Result()
"""
REPLACE = "import os, tputrain.commands as a; a.__path__.insert(0, os.environ['STAND_INS']); "
COMMAND = REPLACE + "import main, sys; sys.argv[1:] = ['train']; main.run()"
API = f"""
import sys, tputrain
from tputrain.api import child
child._SECONDS_TO_END, child._START = 5, {REPLACE!r} + child._START
try:
    tputrain.train(model_dir="unused")
except tputrain.UserError:
    sys.exit(2)
"""


@pytest.fixture
def hosts(tmp_path):
    """Starts a program on two hosts, each with its own work."""
    (tmp_path / "train.py").write_text(ACTION)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    shared = os.environ | {"JAX_COORDINATOR_BIND_ADDRESS": address, "STAND_INS": str(tmp_path)}
    started = []

    def start(program, *works):
        for rank, work in enumerate(works):
            env = shared | {"RANK": str(rank), "WORK": work}
            started.append(subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, env=env))
        return started

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_a_second_ctrl_c_does_not_wait_for_the_other_host(hosts):
    _, other = hosts(COMMAND, "time.sleep(600)", "raise KeyboardInterrupt")
    assert other.wait(120) == 75


@pytest.mark.slow
def test_a_stopped_host_waits_for_the_chiefs_checkpoint(hosts):
    stop = "raise Interrupted('Stopped.', code='interrupted')"
    assert [host.wait(120) for host in hosts(COMMAND, stop, f"time.sleep(5); {stop}")] == [75, 75]


@pytest.mark.slow
def test_a_late_signal_to_a_stopped_host_spares_the_chiefs_checkpoint(hosts):
    stop = "raise Interrupted('Stopped.', code='interrupted')"
    late = "os.system(f'(sleep 2; kill -TERM {os.getpid()}) &')"
    started = hosts(COMMAND, f"{late}; {stop}", f"time.sleep(8); {stop}")
    assert [host.wait(120) for host in started] == [75, 75]


@pytest.mark.slow
def test_the_api_waits_for_a_chief_that_exports_for_long(hosts):
    assert [host.wait(120) for host in hosts(API, "pass", "time.sleep(15)")] == [0, 0]


@pytest.mark.slow
def test_the_api_reports_one_hosts_error(hosts):
    _, other = hosts(API, "time.sleep(20)", "raise UserError('Only here.', code='no_data')")
    assert other.wait(120) == 2


@pytest.mark.slow
def test_a_host_waits_for_a_chief_that_converts_for_long(hosts):
    assert [host.wait(120) for host in hosts(API, "time.sleep(35); meet()", "meet()")] == [0, 0]
