"""Compiles FOLDER/program.pb as FOLDER/request.json asks, and writes FOLDER/answer.json.

This script runs in the compiler's environment, which has JAX but not tputrain. So it imports the
JAX engine's module by its path.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import importlib.util
import json
import re
import sys
import uuid
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import compiler
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax.experimental import topologies
from jax.extend.mlir import ir

Answer = dict[str, Any]
# The same fields as `tracing.Hlo`, which needs TensorFlow.
Hlo = collections.namedtuple("Hlo", ["program", "batch", "captured", "results"])

_JAX_PROGRAMS = Path(__file__).parents[3] / "training/engines/jax_programs.py"
# libtpu's messages for a program that does not fit. Each captures the size needed, and its unit.
_OUT_OF_MEMORY = (
    r"\(([\d.]+)([KMGT])\) exceeds available HBM",
    r"Used ([\d.]+)([KMGT]) of \S+ hbm",
    r"Allocation \(size=(\d+)()\) would exceed memory.*space=hbm",
)
_UNIT_BYTES = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def main(folder: Path) -> None:
    request = json.loads((folder / "request.json").read_text())
    cache_folder = Path(request.pop("cache"))
    hlo = (folder / "program.pb").read_bytes()
    jax_programs = _import_file(_JAX_PROGRAMS)
    with mlir.make_ir_context():
        module = jax_programs.as_stablehlo(hlo, partitioned=False)
        if request["study_layout"]:
            _force_row_major_images(module)
        cache_file = cache_folder / f"{_cache_key(module, request)}.json"
        answer = _read_cache(cache_file)
        if answer is None:
            answer = _compile(request, hlo, module, jax_programs)
            if "rejected" not in answer:  # A rejection may be this machine's fault.
                _write_cache(cache_file, answer)
    (folder / "answer.json").write_text(json.dumps(answer))


def _import_file(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _force_row_major_images(module: ir.Module) -> None:
    """Gives the uint8 arguments the layout that they have on the host."""
    (function,) = [op for op in module.body if op.name.value == "main"]
    new_attributes = []
    for argument, old_attributes in zip(function.arguments, function.arg_attrs, strict=True):
        attributes = {attribute.name: attribute.attr for attribute in old_attributes}
        if argument.type.element_type == ir.IntegerType.get_unsigned(8):
            minor_to_major = ",".join(str(axis) for axis in reversed(range(argument.type.rank)))
            attributes["mhlo.layout_mode"] = ir.StringAttr.get("{" + minor_to_major + "}")
        new_attributes.append(ir.DictAttr.get(attributes))
    function.arg_attrs = new_attributes


def _compile(request: dict[str, Any], hlo: bytes, module: ir.Module, jax_programs: Any) -> Answer:
    devices, limit_bytes = _devices_and_memory(request)
    try:
        if request["jax_loop"]:
            executable = _compile_jax_loop(request, hlo, devices, jax_programs)
        else:
            executable = _compile_step(module, devices)
        answer = _answer_from_executable(executable, with_listing=request["study_layout"])
    except jax.errors.JaxRuntimeError as error:
        answer = _answer_from_error(str(error))
    answer["limit_bytes"] = limit_bytes
    return answer


def _devices_and_memory(request: dict[str, Any]) -> tuple[list, int]:
    """Returns the devices to compile for, and the bytes that a program may use on each."""
    options = {}
    if request["slice"].startswith("v4"):
        # Cloud TPUs run a chip's two cores as one device. Only for v4 is that not the default.
        options["chip_config_name"] = "megacore"
    devices = topologies.get_topology_desc(request["slice"], "tpu", **options).devices
    return devices[: request["replicas"]], devices[0].device_memory_bytes_limit


def _compile_step(module: ir.Module, devices: list) -> Any:
    options = compiler.get_compile_options(len(devices), 1, device_assignment=devices)
    return devices[0].client.compile(module, xla_client.DeviceList(tuple(devices)), options)


def _compile_jax_loop(request: dict[str, Any], hlo: bytes, devices: list, jax_programs: Any) -> Any:
    step = Hlo(hlo, *_lists_to_tuples(request["signature"]))
    loop = _lists_to_tuples(request["jax_loop"])
    mesh = jax.sharding.Mesh(np.array(devices), (jax_programs.AXIS,))
    program, arguments = jax_programs.with_arguments(step, mesh, *loop)
    return program.lower(*arguments).compile().runtime_executable()


def _lists_to_tuples(value: Any) -> Any:
    """Restores the tuples that JSON turned into lists, since JAX needs to hash them."""
    if isinstance(value, list):
        return tuple(_lists_to_tuples(item) for item in value)
    return value


def _answer_from_executable(executable: Any, with_listing: bool) -> Answer:
    memory = executable.get_compiled_memory_stats()
    hbm_bytes = (
        memory.argument_size_in_bytes
        + memory.output_size_in_bytes
        - memory.alias_size_in_bytes  # Outputs that reuse an argument's buffer.
        + memory.temp_size_in_bytes
        + memory.generated_code_size_in_bytes
    )
    return {
        "fits": True,
        "hbm_bytes": hbm_bytes,
        "flops": executable.cost_analysis()["flops"],
        "listing": executable.hlo_modules()[0].to_string() if with_listing else None,
    }


def _answer_from_error(message: str) -> Answer:
    """Tells a program that needs too much memory from one that cannot be compiled at all."""
    for pattern in _OUT_OF_MEMORY:
        if match := re.search(pattern, message):
            size, unit = match.groups()
            return {"fits": False, "hbm_bytes": round(float(size) * _UNIT_BYTES[unit])}
    return {"rejected": message}


def _cache_key(module: ir.Module, request: dict[str, Any]) -> str:
    """A hash of all that the answer depends on: the program, the request, versions and code."""
    versions = [metadata.version("jaxlib"), metadata.version("libtpu")]
    parts = [str(module), request, versions, Path(__file__).read_text(), _JAX_PROGRAMS.read_text()]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _read_cache(path: Path) -> Answer | None:
    try:
        answer = json.loads(path.read_text())
    except (OSError, ValueError):
        return None
    return {**answer, "cached": True}


def _write_cache(path: Path, answer: Answer) -> None:
    # A cache that cannot be written must not lose an answer that took minutes to compute.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{uuid.uuid4().hex}")
        partial.write_text(json.dumps(answer))
        partial.replace(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
