"""Compiles FOLDER/program.pb as FOLDER/request.json asks, and writes FOLDER/answer.json.

This script runs in the compiler's environment, which has JAX and nothing of tputrain.
"""

from __future__ import annotations

import contextlib
import hashlib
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
from jax.extend.mlir import hlo_to_stablehlo, ir
from jax.extend.mlir.dialects import stablehlo

Answer = dict[str, Any]

_MARK = "cross_replica_sum"  # Left by tputrain/checks/lowering.py.
_OUT_OF_MEMORY = (
    r"\(([\d.]+)([KMGT])\) exceeds available HBM",
    r"Used ([\d.]+)([KMGT]) of \S+ hbm",
    r"Allocation \(size=(\d+)()\) would exceed memory.*space=hbm",
)
_UNITS = {"": 0, "K": 10, "M": 20, "G": 30, "T": 40}


def main(folder: Path) -> None:
    request = json.loads((folder / "request.json").read_text())
    cache = Path(request.pop("cache"))
    with mlir.make_ir_context():
        module = ir.Module.parse(hlo_to_stablehlo((folder / "program.pb").read_bytes()))
        module.operation.walk(_mend)
        if request["study_layout"]:
            _pin_images(module)
        entry = cache / f"{_key(module, request)}.json"
        try:
            answer = {**json.loads(entry.read_text()), "cached": True}
        except (OSError, ValueError):
            answer = _compile(module, request)
            if "rejected" not in answer:  # The cause may have been this machine's.
                _keep(entry, answer)
    (folder / "answer.json").write_text(json.dumps(answer))


def _mend(op: ir.Operation) -> ir.WalkResult:
    if op.name == "mhlo.copy":  # StableHLO has none, and the compiler adds those that it needs.
        _replace(op, op.operands[0])
    elif op.name == "stablehlo.custom_call" and op.opview.call_target_name.value == _MARK:
        _replace(op, _all_reduce(op))
    return ir.WalkResult.ADVANCE


def _replace(op: ir.Operation, value: ir.Value) -> None:
    op.result.replace_all_uses_with(value)
    op.erase()


def _all_reduce(mark: ir.Operation) -> ir.Value:
    groups = np.array(json.loads(mark.attributes["backend_config"].value), np.int64)
    with ir.InsertionPoint(mark), mark.location:
        scalar = ir.RankedTensorType.get([], mark.result.type.element_type)
        total = stablehlo.AllReduceOp(
            [mark.result.type], list(mark.operands), ir.DenseIntElementsAttr.get(groups)
        )
        body = total.regions[0].blocks.append(scalar, scalar)
        with ir.InsertionPoint(body):
            stablehlo.return_([stablehlo.add(*body.arguments)])
    return total.result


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
    numbers: dict[str, int] = {}  # TensorFlow names functions by a counter.
    text = re.sub(r"@[\w.$-]+", lambda m: f"@{numbers.setdefault(m[0], len(numbers))}", str(module))
    versions = [metadata.version(name) for name in ("jaxlib", "libtpu")]
    parts = [text, request, versions, Path(__file__).read_text()]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _compile(module: ir.Module, request: dict[str, Any]) -> Answer:
    # Cloud TPUs run a v4 chip's two cores as one device. Only for v4 is that not the default.
    chip = {"chip_config_name": "megacore"} if request["slice"].startswith("v4") else {}
    devices = topologies.get_topology_desc(request["slice"], "tpu", **chip).devices
    devices = devices[: request["replicas"]]
    limit = {"limit_bytes": devices[0].device_memory_bytes_limit}
    options = compiler.get_compile_options(len(devices), 1, device_assignment=devices)
    try:
        program = devices[0].client.compile(module, xla_client.DeviceList(tuple(devices)), options)
    except jax.errors.JaxRuntimeError as error:
        return _refusal(str(error)) | limit
    memory = program.get_compiled_memory_stats()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        **limit,
        "fits": True,
        "hbm_bytes": held + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes,
        "flops": program.cost_analysis()["flops"],
        "listing": program.hlo_modules()[0].to_string() if request["study_layout"] else None,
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
