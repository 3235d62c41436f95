"""The real TPU compiler, and the setting up of its environment."""

# ruff: noqa: F811
import os
import platform
import shlex
import subprocess
import sys

import pytest
import tensorflow as tf

from tests.conftest import ROOT, raises, tputrain
from tests.tputrain.checks.test_preflight import (
    Report,  # noqa: F401
    data,  # noqa: F401
)
from tpu_utils import topologies
from tputrain.checks.compiler import environment
from tputrain.checks.compiler.client import compile_hlo

needs_compiler = pytest.mark.skipif(
    not os.environ.get(environment.VARIABLE),
    reason=os.environ.get("TPUTRAIN_NO_COMPILER")
    or f"set {environment.VARIABLE} to the Python that `{environment.INSTALL}` prints",
)
# The compiler's process as it is, but with XLA's compiler for CPUs in libtpu's place.
ON_CPUS = """
import pathlib, sys, jax
from tputrain.checks.compiler import worker

jax.config.update("jax_num_cpu_devices", 4)
worker._devices_and_memory = lambda request: (jax.devices()[: request["replicas"]], 2**30)
worker.metadata.version = str
client = worker.xla_client.Client
client.compile = client.compile_and_load  # The client for CPUs cannot compile without loading.
worker.main(pathlib.Path(sys.argv[-1]))
"""
TOY = "train.batch_size=64,eval.batch_size=64"


@needs_compiler
@pytest.mark.parametrize(
    "tpu_type",
    [
        "v5e-8",
        *(
            pytest.param(f"{g}-8", marks=pytest.mark.slow)
            for g in ("v2", "v3", "v4", "v5p", "v6e", "tpu7x")
        ),
    ],
)
def test_the_toy_model_compiles(data, tpu_type):
    report = Report(data, TOY, tpu_type=tpu_type)
    assert report.code == 0 and "Evaluation" in report.text("compiler", "passed")
    figures, nominal = report.json, topologies.parse(tpu_type)
    assert 0.9 * nominal.hbm_bytes < figures["hbm_limit_bytes"] < 1.01 * nominal.hbm_bytes
    assert 0 < figures["eval_hbm_bytes"] < figures["hbm_bytes"] < 2**26
    # Two strided 3x3 convolutions on 16 px, forward and back, less what falls on the padding.
    forward = 2 * 9 * (8 * 8 * 3 * 8 + 4 * 4 * 8 * 16) * 64 // nominal.replicas
    assert 1.5 * forward < figures["flops"] < 6 * forward


@needs_compiler
@pytest.mark.slow
def test_the_flops_count_every_pass(data):
    whole, parts = (
        Report(data, f"train.batch_size=512,train.grad_accum_steps={passes}").json["flops"]
        for passes in (1, 4)
    )
    assert parts == pytest.approx(whole, rel=0.1)


def compiled(function, *shape):
    specs = tf.TensorSpec(shape)
    hlo = tf.function(function, jit_compile=True, autograph=False).experimental_get_compiler_ir(
        specs
    )
    return compile_hlo(hlo("hlo_serialized"), "v5e", 1, "Compiling")


@needs_compiler
@pytest.mark.slow
def test_answers_are_kept_for_the_same_program_only():
    functions = (lambda x: x * 2, lambda x: x * 2, lambda x: x * 3)
    first, again, other = (compiled(function, 1024, 1024) for function in functions)
    assert (first.cached, other.cached) == (False, False) and again == first._replace(cached=True)
    assert first.hbm_bytes == pytest.approx(2 * 4 * 1024**2, rel=0.05)  # The input and the output.


@needs_compiler
@pytest.mark.slow
def test_what_does_not_fit_has_the_compilers_figure():
    found = compiled(lambda x: tf.reduce_sum(x), 2**17, 2**16)
    assert (found.fits, found.hbm_bytes) == (False, 32 * 2**30)


@needs_compiler
@pytest.mark.slow
def test_resnet50_fits_v5e_at_128_a_core_and_not_at_2048():
    given = {"tpu_type": "v5e-8", "model_name": "resnet50", "dataset_cfg": "resnet"}
    small, large = (
        Report("null", f"train.batch_size={8 * batch}", hparam_str="train.split=train", **given)
        for batch in (128, 2048)
    )
    assert (small.code, large.code) == (0, 2)
    assert 2**30 < small.json["hbm_bytes"] < small.json["hbm_limit_bytes"] < large.json["hbm_bytes"]
    # The published cost is 4.1 G multiply-adds forward, and going back costs twice that.
    assert small.json["flops"] == pytest.approx(128 * 3 * 2 * 4.1e9, rel=0.1)
    passes = large.json["suggested_grad_accum_steps"]
    assert f"steps={passes} keeps the recipe (compiled: " in large.text("compiler", "failed")


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.jax
@pytest.mark.parametrize("engine", ["jax", pytest.param("strategy", marks=pytest.mark.slow)])
def test_the_compilers_process_builds_the_engines_program(data, tmp_path, monkeypatch, engine):
    (tmp_path / "on_cpus.py").write_text(ON_CPUS)
    command = f'exec {shlex.join([sys.executable, str(tmp_path / "on_cpus.py")])} "$@"'
    monkeypatch.setenv(environment.VARIABLE, script(tmp_path / "python", command))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    settings = f"{TOY},train.isize=32,eval.isize=32"
    report = Report(data, settings, engine=engine)
    assert "Evaluation" in report.text("compiler", "passed")
    figures = report.json
    assert (figures["hbm_limit_bytes"], figures["estimated_hbm_bytes"]) == (2**30, None)
    # Only the JAX engine's loop takes the input of 64 steps at once.
    assert (figures["hbm_bytes"] > 64 * 16 * 32 * 32 * 3) == (engine == "jax")
    if engine == "strategy":
        assert "from the cache" in Report(data, settings, engine=engine).text("compiler", "passed")


def test_a_broken_environment_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv(environment.VARIABLE, str(tmp_path / "python"))
    assert tputrain("preflight", tpu_type="v4-8").refusal == "bad_compiler_python"
    script(tmp_path / "python", "echo No module named jax >&2; exit 1")
    with raises("compiler_crashed") as raised:
        compile_hlo(b"", "v4", 1, "Compiling")
    assert "No module named jax" in str(raised.value)


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="libtpu is for x86-64 Linux"
)
def test_only_a_complete_install_counts_and_it_is_made_once(tmp_path, monkeypatch):
    monkeypatch.delenv(environment.VARIABLE, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    inner = script(tmp_path / "inner", 'test -z "$PIP_ERROR" || { echo "$PIP_ERROR"; exit 1; }')
    base = script(tmp_path / "base", f'mkdir -p "$4/bin" && cp {inner} "$4/bin/python"')
    monkeypatch.setattr(environment, "_base_python", lambda: base)

    monkeypatch.setenv("PIP_ERROR", "No matching distribution")
    outcome = tputrain("preflight", "--install_compiler")
    assert (outcome.code, outcome.error_code) == (1, "compiler_install_failed")
    assert "No matching distribution" in outcome.err
    assert environment.find() is None
    monkeypatch.delenv("PIP_ERROR")
    python = tputrain("preflight", "--install_compiler").json["compiler_python"]
    assert environment.find() == python and python.startswith(str(tmp_path))
    monkeypatch.setenv("PIP_ERROR", "Installed twice")
    assert tputrain("preflight", "--install_compiler").json["compiler_python"] == python


@pytest.mark.slow
def test_ci_goes_on_without_the_compiler_and_says_why(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != environment.VARIABLE}
    env |= {"PIP_NO_INDEX": "1", "XDG_CACHE_HOME": str(tmp_path)}
    steps = 'set -euo pipefail; source .ci/install-compiler "$0"; "$0" -m pytest -rs "$1"'
    command = ["bash", "-c", steps, sys.executable, f"{__file__}::test_the_toy_model_compiles"]
    before, _, skips = subprocess.check_output(command, cwd=ROOT, env=env, text=True).partition(
        "SKIPPED"
    )
    for said in (before, skips):
        assert "could not be installed" in said and "No matching distribution" in said
