"""Compiles FOLDER/program.pb as FOLDER/request.json asks, and writes FOLDER/answer.json.

This script runs in the compiler's environment, which has JAX and nothing of tputrain. It loads
the JAX engine's programs by their file's path.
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
Hlo = collections.namedtuple("Hlo", "program batch captured results")  # As in `tracing`.

_PROGRAMS = Path(__file__).parents[3] / "training/engines/jax_programs.py"
_OUT_OF_MEMORY = (
    r"\(([\d.]+)([KMGT])\) exceeds available HBM",
    r"Used ([\d.]+)([KMGT]) of \S+ hbm",
    r"Allocation \(size=(\d+)()\) would exceed memory.*space=hbm",
)
_UNITS = {"": 0, "K": 10, "M": 20, "G": 30, "T": 40}


def main(folder: Path) -> None:
    request = json.loads((folder / "request.json").read_text())
    cache = Path(request.pop("cache"))
    hlo, programs = (folder / "program.pb").read_bytes(), _load(_PROGRAMS)
    with mlir.make_ir_context():
        module = programs.as_stablehlo(hlo, partitioned=False)
        if request["study_layout"]:
            _pin_images(module)
        entry = cache / f"{_key(module, request)}.json"
        try:
            answer = {**json.loads(entry.read_text()), "cached": True}
        except (OSError, ValueError):
            devices, limit = _devices(request)
            try:
                if request["looped"]:
                    program = _compile_loop(programs, hlo, devices, *_tuples(request["looped"]))
                else:
                    program = _compile_step(module, devices)
                answer = _figures(program, request["study_layout"])
            except jax.errors.JaxRuntimeError as error:
                answer = _refusal(str(error))
            answer["limit_bytes"] = limit
            if "rejected" not in answer:  # The cause may have been this machine's.
                _keep(entry, answer)
    (folder / "answer.json").write_text(json.dumps(answer))


def _load(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _tuples(value: Any) -> Any:
    """JAX hashes what JSON has turned into lists."""
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _pin_images(module: ir.Module) -> None:
    (entry,) = (op for op in module.body if op.name.value == "main")
    attributes = [{each.name: each.attr for each in given} for given in entry.arg_attrs]
    for argument, named in zip(entry.arguments, attributes, strict=True):
        if argument.type.element_type == ir.IntegerType.get_unsigned(8):
            minor_first = ",".join(map(str, reversed(range(argument.type.rank))))
            named["mhlo.layout_mode"] = ir.StringAttr.get(f"{{{minor_first}}}")
    entry.arg_attrs = [ir.DictAttr.get(named) for named in attributes]


def _key(module: ir.Module, request: dict[str, Any]) -> str:
    """Follows from the program itself, so that no change to a model or to the code goes unseen."""
    versions = [metadata.version(name) for name in ("jaxlib", "libtpu")]
    parts = [str(module), request, versions, Path(__file__).read_text(), _PROGRAMS.read_text()]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _devices(request: dict[str, Any]) -> tuple[list, int]:
    """And the bytes of memory that the compiler may use on each."""
    # Cloud TPUs run a v4 chip's two cores as one device. Only for v4 is that not the default.
    chip = {"chip_config_name": "megacore"} if request["slice"].startswith("v4") else {}
    devices = topologies.get_topology_desc(request["slice"], "tpu", **chip).devices
    return devices[: request["replicas"]], devices[0].device_memory_bytes_limit


def _compile_step(module: ir.Module, devices: list) -> Any:
    options = compiler.get_compile_options(len(devices), 1, device_assignment=devices)
    return devices[0].client.compile(module, xla_client.DeviceList(tuple(devices)), options)


def _compile_loop(programs: Any, hlo: bytes, devices: list, shapes: tuple, loop: tuple) -> Any:
    mesh = jax.sharding.Mesh(np.array(devices), (programs.AXIS,))
    program, arguments = programs.with_arguments(Hlo(hlo, *shapes), mesh, *loop)
    return program.lower(*arguments).compile().runtime_executable()


def _figures(program: Any, with_listing: bool) -> Answer:
    memory = program.get_compiled_memory_stats()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        "fits": True,
        "hbm_bytes": held + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes,
        "flops": program.cost_analysis()["flops"],
        "listing": program.hlo_modules()[0].to_string() if with_listing else None,
    }


def _refusal(message: str) -> Answer:
    for pattern in _OUT_OF_MEMORY:
        if needed := re.search(pattern, message):
            return {"fits": False, "hbm_bytes": round(float(needed[1]) * 2 ** _UNITS[needed[2]])}
    return {"rejected": message}


def _keep(entry: Path, answer: Answer) -> None:
    with contextlib.suppress(OSError):  # An answer that took minutes is worth more than its copy.
        entry.parent.mkdir(parents=True, exist_ok=True)
        partial = entry.with_suffix(f".{uuid.uuid4().hex}")
        partial.write_text(json.dumps(answer))
        partial.replace(entry)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
