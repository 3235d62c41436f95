"""The JAX engine's programs: a traced step, replicated over a mesh and repeated in a loop.

This file imports only JAX and NumPy, since the TPU compiler's environment has nothing else.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import hlo_to_stablehlo, ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

if TYPE_CHECKING:
    from training.engines.tracing import Hlo, Shape

AXIS = "replica"
WHOLE, SPLIT = PartitionSpec(), PartitionSpec(AXIS)
_MARK = "cross_replica_sum"  # Left by `tracing`.
_BYTES_PER_CALL = 128 << 20  # Of input, on each device. Up to four calls' input is held there.
_MOST_STEPS_PER_CALL = 64


def steps_per_call(hlo: Hlo, wanted: int) -> int:
    size = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in hlo.batch)
    return max(1, min(wanted, _MOST_STEPS_PER_CALL, _BYTES_PER_CALL // size))


def eval_steps_per_call(hlo: Hlo, wanted: int, steps: int) -> int:
    """Every call is full, the last with as little padding as can be."""
    calls = -(-steps // steps_per_call(hlo, wanted))
    return -(-steps // calls)


def training(hlo: Hlo, mesh: Any) -> Any:
    """(state, batches, count) -> (state, a token that is ready when the steps are done).

    The state is the step's captured tensors, and is donated. Each of `batches` holds a tensor of
    several steps, joined along the first axis, of which the first `count` are taken.
    """

    def train(state: list, batches: list, count: jax.Array) -> tuple[list, jax.Array]:
        if _room(hlo, batches) == 1:
            return _step(hlo, state, batches, 0)[1], count
        return jax.lax.fori_loop(0, count, lambda i, s: _step(hlo, s, batches, i)[1], state), count

    specs = {"in_specs": (WHOLE, SPLIT, WHOLE), "out_specs": WHOLE}
    return jax.jit(jax.shard_map(train, mesh=mesh, check_vma=False, **specs), donate_argnums=0)


def evaluation(hlo: Hlo, mesh: Any, is_rows: Sequence[bool]) -> Any:
    """(weights, batches) -> each step's results over all replicas: rows joined, the rest added."""

    def evaluate(weights: list, batches: list) -> list:
        def step(index: jax.Array) -> list:
            return [
                jax.lax.all_gather(x, AXIS, tiled=True) if rows else jax.lax.psum(x, AXIS)
                for x, rows in zip(_step(hlo, weights, batches, index)[0], is_rows, strict=True)
            ]

        return jax.lax.map(step, np.arange(_room(hlo, batches)))

    specs = {"in_specs": (WHOLE, SPLIT), "out_specs": WHOLE}
    return jax.jit(jax.shard_map(evaluate, mesh=mesh, check_vma=False, **specs))


def with_arguments(
    hlo: Hlo, mesh: Any, wanted: int, is_rows: Sequence[bool] = (), eval_steps: int = 0
) -> tuple[Any, tuple]:
    """The engine's program, of evaluation if `eval_steps`, and stand-ins for its arguments."""
    if not eval_steps:
        return training(hlo, mesh), arguments(hlo, mesh, steps_per_call(hlo, wanted))
    steps = eval_steps_per_call(hlo, wanted, eval_steps)
    return evaluation(hlo, mesh, is_rows), arguments(hlo, mesh, steps)[:2]


def arguments(hlo: Hlo, mesh: Any, steps: int) -> tuple[list, list, jax.ShapeDtypeStruct]:
    """Stand-ins for the arguments of `training`. The first two are those of `evaluation`."""

    def like(shape: Sequence[int], dtype: str, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(mesh, spec)
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype), sharding=sharding)

    return (
        [like(shape, dtype, WHOLE) for shape, dtype in hlo.captured],
        [like((n * steps * mesh.size, *rest), dtype, SPLIT) for (n, *rest), dtype in hlo.batch],
        like((), "int32", WHOLE),
    )


def _room(hlo: Hlo, batches: list) -> int:
    return len(batches[0]) // hlo.batch[0][0][0]


def _step(hlo: Hlo, captured: list, batches: list, index: jax.Array | int) -> tuple[list, list]:
    """The results of one step, and the next values of what it captured."""
    # Stacked on an axis of their own, the transposed images would be tiled, and so reordered.
    batch = [
        jax.lax.dynamic_slice_in_dim(joined, index * shape[0], shape[0])
        for joined, (shape, _) in zip(batches, hlo.batch, strict=True)
    ]
    # TensorFlow's own replica id would be 0 on every device.
    outputs = _call.bind(jax.lax.axis_index(AXIS), *batch, *captured, hlo=hlo)
    return outputs[: len(hlo.results)], outputs[len(hlo.results) :]


def _abstract(shape: Shape, mesh: Any) -> jax.core.ShapedArray:
    dtype = jax.dtypes.canonicalize_dtype(shape[1])
    return jax.core.ShapedArray(shape[0], dtype, sharding=NamedSharding(mesh, WHOLE))


def _outputs(replica_id: Any, *_: Any, hlo: Hlo) -> list:
    return [_abstract(shape, replica_id.sharding.mesh) for shape in hlo.results + hlo.captured]


def _lower(context: Any, *operands: ir.Value, hlo: Hlo) -> list[ir.Value]:
    module = as_stablehlo(hlo.program, partitioned=True)
    signature = ir.SymbolTable(module.operation)["main"].type
    outer = context.module_context
    name = mlir.merge_mlir_modules(outer.module, "step", module, dst_symtab=outer.symbol_table)
    # JAX keeps TensorFlow's 64-bit integers, the step among them, in 32 bits.
    inputs = list(map(_converted, operands, signature.inputs))
    call = func.CallOp(signature.results, ir.FlatSymbolRefAttr.get(name), inputs)
    return [
        _converted(value, ir.RankedTensorType.get(out.shape, mlir.dtype_to_ir_type(out.dtype)))
        for value, out in zip(call.results, context.avals_out, strict=False)
    ]


def _converted(value: ir.Value, wanted: ir.Type) -> ir.Value:
    return value if value.type == wanted else stablehlo.convert(wanted, value)


_call = Primitive("tensorflow_step")
_call.multiple_results = True
_call.def_abstract_eval(_outputs)
mlir.register_lowering(_call, _lower)  # For every platform.


def as_stablehlo(program: bytes, partitioned: bool) -> ir.Module:
    """In the current MLIR context. JAX's devices are XLA's partitions, and not its replicas."""
    module = ir.Module.parse(hlo_to_stablehlo(program))

    def mend(op: ir.Operation) -> ir.WalkResult:
        if op.name == "mhlo.copy":  # StableHLO has none, and the compiler adds those that it needs.
            _replace(op, op.operands[0])
        elif op.name == "stablehlo.custom_call" and op.opview.call_target_name.value == _MARK:
            _replace(op, _all_reduce(op, partitioned))
        return ir.WalkResult.ADVANCE

    module.operation.walk(mend)
    # TensorFlow names modules and functions by a counter, which no cache of programs could match.
    ir.SymbolTable.set_symbol_name(module.operation, "step")
    for number, function in enumerate(module.body):
        if (old := function.name.value) != "main":
            ir.SymbolTable.replace_all_symbol_uses(old, f"part{number}", module.operation)
            ir.SymbolTable.set_symbol_name(function, f"part{number}")
    return module


def _replace(op: ir.Operation, value: ir.Value) -> None:
    op.result.replace_all_uses_with(value)
    op.erase()


def _all_reduce(mark: ir.Operation, partitioned: bool) -> ir.Value:
    groups = np.array(json.loads(mark.attributes["backend_config"].value), np.int64)
    with ir.InsertionPoint(mark), mark.location:
        total = stablehlo.AllReduceOp(
            [mark.result.type],
            list(mark.operands),
            ir.DenseIntElementsAttr.get(groups),
            channel_handle=stablehlo.ChannelHandle.get(1, 1) if partitioned else None,
            use_global_device_ids=partitioned or None,
        )
        scalar = ir.RankedTensorType.get([], mark.result.type.element_type)
        body = total.regions[0].blocks.append(scalar, scalar)
        with ir.InsertionPoint(body):
            stablehlo.return_([stablehlo.add(*body.arguments)])
    return total.result
