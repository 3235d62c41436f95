"""Starts commands as forks of a process that has imported TensorFlow, which spares each of them
some five seconds."""

import atexit
import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

# Python, the loader and TensorFlow read these as they start, so a fork would not see a change.
_READ_AT_START = ("PYTHON", "LD_", "TF_CPP", "TF_ENABLE", "XLA_", "CUDA_", "GCS_")
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tensorflow", "keras"])


def _read_at_start(environment):
    return {name: value for name, value in environment.items() if name.startswith(_READ_AT_START)}


class ForkServer:
    """Make it once the tests' environment variables are set."""

    def __init__(self):
        self._environment = _read_at_start(os.environ)

    def can_fork(self, environment):
        # The server starts with the first fork, in this process's environment at that time.
        return _read_at_start(environment) == _read_at_start(os.environ) == self._environment

    def start(self, arguments, environment):
        return ForkedCommand(arguments, environment)


class ForkedCommand:
    """`main.py` with these arguments. It has the parts of `subprocess.Popen` that tests use."""

    def __init__(self, arguments, environment):
        self.args = arguments
        pipes = [_CONTEXT.Pipe(duplex=False) for _ in range(2)]
        writers = [writer for _, writer in pipes]
        self._process = _CONTEXT.Process(target=_run, args=(arguments, environment, writers))
        self._process.start()
        self.pid = self._process.pid
        self.stdout, self.stderr = (os.fdopen(os.dup(reader.fileno())) for reader, _ in pipes)
        for reader, writer in pipes:
            reader.close()
            writer.close()
        self._outputs = None

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def communicate(self, timeout=None):
        if self._outputs is None:
            readers = ThreadPoolExecutor(2)
            self._outputs = [readers.submit(_read, pipe) for pipe in (self.stdout, self.stderr)]
            readers.shutdown(wait=False)
        self.wait(timeout)
        return tuple(output.result(timeout) for output in self._outputs)

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _read(pipe):
    with pipe:
        return pipe.read()


def _run(arguments, environment, writers):
    for descriptor, writer in enumerate(writers, start=1):
        os.dup2(writer.fileno(), descriptor)
        writer.close()
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["tputrain", *arguments]
    import main

    try:
        main.run()
    finally:
        atexit._run_exitfuncs()  # multiprocessing ends its forks without them.
