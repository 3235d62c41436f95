import contextlib
import gc
import importlib.util
import io
import json
import logging
import os
import signal
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

from hparams import errors
from tests.fork_server import ForkServer

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["NO_GCE_CHECK"] = "true"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# A shell's background job ignores Ctrl-C, and the commands that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Tracing makes objects by the million. At the default, collecting takes a tenth of the tests' time.
gc.set_threshold(100_000)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

FORK_SERVER = ForkServer()
ROOT = Path(__file__).parent.parent
HAS_ESTIMATOR = importlib.util.find_spec("tensorflow_estimator") is not None
# Where the Estimator engine is the default, the strategy engine is one variant of many.
STRATEGY_MARKS = [pytest.mark.slow] if HAS_ESTIMATOR else []


def pytest_runtest_setup(item):
    if item.get_closest_marker("estimator") and not HAS_ESTIMATOR:
        pytest.skip("TPUEstimator needs TensorFlow 2.15")
    if item.get_closest_marker("jax") and not importlib.util.find_spec("jax"):
        pytest.skip("the JAX engine needs the extra `jax`, and so the current stack")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def frozen_heap():
    """Training ends with a garbage collection, which would take a second if it searched all that
    TensorFlow and the earlier tests have left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(
    params=[
        pytest.param("estimator", marks=pytest.mark.estimator),
        pytest.param("strategy", marks=STRATEGY_MARKS),
        pytest.param("jax", marks=[pytest.mark.jax, pytest.mark.slow]),
    ]
)
def engine(request):
    """Each stack's quick tests take the engine that it would choose."""
    return request.param


@pytest.fixture
def logged(monkeypatch):
    """The messages logged so far, wherever an earlier command has pointed the loggers."""
    messages, call_handlers = [], logging.Logger.callHandlers

    def record(logger, entry):
        messages.append(entry.getMessage())
        call_handlers(logger, entry)

    monkeypatch.setattr(logging.Logger, "callHandlers", record)
    return messages


@pytest.fixture
def warned():
    """The codes of the warnings so far."""
    codes = []
    handler = logging.Handler()
    handler.emit = lambda record: codes.append(record.code)
    errors.WARNINGS.addHandler(handler)
    yield codes
    errors.WARNINGS.removeHandler(handler)


@contextlib.contextmanager
def raises(code):
    """The block must raise one of our errors, with this code."""
    with pytest.raises(errors.Error) as raised:
        yield raised
    assert raised.value.code == code, raised.value


@pytest.fixture(scope="session")
def real_data(tmp_path_factory):
    """Gives a file of $TPUTRAIN_TEST_DATA, or the unpacked folder of NAME.tar.gz."""
    unpacked = {}

    def get(name):
        if not os.environ.get("TPUTRAIN_TEST_DATA"):
            pytest.skip("set TPUTRAIN_TEST_DATA to the folder of real test data")
        path = Path(os.environ["TPUTRAIN_TEST_DATA"], name)
        if path.exists():
            return path
        if name not in unpacked:
            unpacked[name] = tmp_path_factory.mktemp(name)
            with tarfile.open(f"{path}.tar.gz") as archive:
                archive.extractall(unpacked[name], filter="data")
        return unpacked[name]

    return get


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Drawn images in `images/SPLIT/CLASS`, converted into `data`: 160 train, 103 validation."""
    from tputrain.data.shapes import draw_folder

    root = tmp_path_factory.mktemp("shapes")
    draw_folder(str(root / "images/train"), per_class=40, side=24)
    draw_folder(str(root / "images/validation"), per_class=26, side=24, seed=1)
    (root / "images/validation/cross/0025.png").unlink()
    assert tputrain("convert", input=root / "images", data_dir=root / "data", num_shards=4).json
    return root


@pytest.fixture(scope="session")
def trained(shapes, tmp_path_factory):
    """A finished run of the toy model on `shapes`. Copy it before changing it."""
    from tests.runs import train

    folder = tmp_path_factory.mktemp("trained") / "run"
    hparams = "train.epochs=40,train.ema_decay=0.9,train.lr_base=1,data.augname=None"
    hparams += ",eval.every_steps=200"
    assert train(shapes, folder, hparams, engine="strategy").json["step"] == 400
    return folder


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        """The message of a user's mistake."""
        assert self.code == 2, self.err
        assert "Traceback" not in self.err
        return self.err[self.err.index("Error: ") :]

    @property
    def refusal(self):
        """The code of a user's mistake."""
        assert self.code == 2, self.err
        return self.error_code

    @property
    def error_code(self):
        """That of any error, whatever the exit code."""
        return json.loads(self.out)["error"]["code"]

    @property
    def warnings(self):
        """Their codes, in order."""
        return [warning["code"] for warning in json.loads(self.out)["warnings"]]


def command_line(*words, **flags):
    """A flag whose value is a list is repeated."""
    line = [str(word) for word in words]
    for name, value in flags.items():
        values = value if isinstance(value, list) else [value]
        line += [f"--{name}={one}" for one in values]
    return line


def tputrain(*words, **flags):
    """Runs a command in this process, with --json."""

    from tputrain import cli

    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = cli.main(command_line(*words, "--json", **flags))
    return Outcome(code, out.getvalue(), err.getvalue())


def start(*words, python=sys.executable, env=None, **flags):
    """Starts a command in a process of its own, with --json."""
    arguments = command_line(*words, "--json", **flags)
    environment = {**os.environ, **(env or {})}
    if python == sys.executable and FORK_SERVER.can_fork(environment):
        return FORK_SERVER.start(arguments, environment)
    return subprocess.Popen(
        [python, str(ROOT / "main.py"), *arguments],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, timeout=600):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return Outcome(process.returncode, out, err)
