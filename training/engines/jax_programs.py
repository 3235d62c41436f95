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
    from training.engines.tracing import Hlo

AXIS = "replica"
REPLICATED = PartitionSpec()
SHARDED = PartitionSpec(AXIS)
_PLACEHOLDER_SUM = "cross_replica_sum"  # The custom call that `tracing` emits.
# The input of one call, on each device. Up to four calls' input is held there at a time.
_MAX_BYTES_PER_CALL = 128 * 2**20
_MAX_STEPS_PER_CALL = 64


def steps_per_call(hlo: Hlo, wanted: int) -> int:
    """Returns how many steps one call runs: `wanted`, or fewer if their input is too large."""
    batch_bytes = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in hlo.batch)
    return max(1, min(wanted, _MAX_STEPS_PER_CALL, _MAX_BYTES_PER_CALL // batch_bytes))


def eval_steps_per_call(hlo: Hlo, wanted: int, total_steps: int) -> int:
    """Spreads an evaluation evenly over its calls, so that the last needs the least padding."""
    num_calls = math.ceil(total_steps / steps_per_call(hlo, wanted))
    return math.ceil(total_steps / num_calls)


def build_train_program(hlo: Hlo, mesh: Any) -> Any:
    """Builds the function `train(state, batches, num_steps) -> (state, token)`.

    `state` is the step's captured tensors, and is donated. Each array in `batches` holds one tensor
    of a batch for several steps, concatenated along the first axis. The first `num_steps` of them
    are used. Block on `token` to wait until the steps are done.
    """

    def train(state: list, batches: list, num_steps: jax.Array) -> tuple[list, jax.Array]:
        def step(index: jax.Array | int, state: list) -> list:
            _, new_state = _run_step(hlo, state, batches, index)
            return new_state

        if _num_batches(hlo, batches) == 1:
            return step(0, state), num_steps
        return jax.lax.fori_loop(0, num_steps, step, state), num_steps

    replicated_train = jax.shard_map(
        train,
        mesh=mesh,
        in_specs=(REPLICATED, SHARDED, REPLICATED),
        out_specs=REPLICATED,
        check_vma=False,
    )
    return jax.jit(replicated_train, donate_argnums=0)


def build_eval_program(hlo: Hlo, mesh: Any, is_rows: Sequence[bool]) -> Any:
    """Builds the function `evaluate(weights, batches)`, which returns each step's totals.

    A total is concatenated across the replicas if `is_rows` says so, and is otherwise summed.
    """

    def evaluate(weights: list, batches: list) -> list:
        def step(index: jax.Array) -> list:
            totals, _ = _run_step(hlo, weights, batches, index)
            combined = []
            for total, concatenate in zip(totals, is_rows, strict=True):
                if concatenate:
                    combined.append(jax.lax.all_gather(total, AXIS, tiled=True))
                else:
                    combined.append(jax.lax.psum(total, AXIS))
            return combined

        return jax.lax.map(step, np.arange(_num_batches(hlo, batches)))

    replicated_evaluate = jax.shard_map(
        evaluate, mesh=mesh, in_specs=(REPLICATED, SHARDED), out_specs=REPLICATED, check_vma=False
    )
    return jax.jit(replicated_evaluate)


def with_arguments(
    hlo: Hlo, mesh: Any, wanted: int, is_rows: Sequence[bool] = (), eval_steps: int = 0
) -> tuple[Any, tuple]:
    """Returns a program and abstract arguments for it, so that it can be compiled without data.

    The program is for evaluation if `eval_steps` is given, and else for training.
    `wanted` is the number of steps per call to aim for.
    """
    if not eval_steps:
        return build_train_program(hlo, mesh), _abstract_arguments(
            hlo, mesh, steps_per_call(hlo, wanted)
        )
    steps = eval_steps_per_call(hlo, wanted, eval_steps)
    weights, batches, _ = _abstract_arguments(hlo, mesh, steps)
    return build_eval_program(hlo, mesh, is_rows), (weights, batches)


def _abstract_arguments(hlo: Hlo, mesh: Any, steps: int) -> tuple[list, list, jax.ShapeDtypeStruct]:
    """Returns the shapes and shardings of the state, the batches and the number of steps."""

    def abstract(shape: Sequence[int], dtype: str, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(mesh, spec)
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype), sharding=sharding)

    state = [abstract(shape, dtype, REPLICATED) for shape, dtype in hlo.captured]
    batches = []
    for shape, dtype in hlo.batch:
        global_shape = (shape[0] * steps * mesh.size, *shape[1:])
        batches.append(abstract(global_shape, dtype, SHARDED))
    return state, batches, abstract((), "int32", REPLICATED)


def _num_batches(hlo: Hlo, batches: list) -> int:
    """Returns how many steps' batches are concatenated in one replica's `batches`."""
    shape, _ = hlo.batch[0]
    return len(batches[0]) // shape[0]


def _run_step(hlo: Hlo, captured: list, batches: list, index: jax.Array | int) -> tuple[list, list]:
    """Runs the step on batch number `index`. Returns its results, and the new `captured`."""
    # The batches are concatenated rather than stacked. With an extra axis, a TPU would tile the
    # transposed images, and so have to reorder them.
    batch = [
        jax.lax.dynamic_slice_in_dim(concatenated, index * shape[0], shape[0])
        for concatenated, (shape, _) in zip(batches, hlo.batch, strict=True)
    ]
    # The id is passed in, since TensorFlow's own replica id would be 0 on every device.
    outputs = _tensorflow_step.bind(jax.lax.axis_index(AXIS), *batch, *captured, hlo=hlo)
    num_results = len(hlo.results)
    return outputs[:num_results], outputs[num_results:]


# A JAX primitive that calls a step which TensorFlow has traced.


def _abstract_eval(replica_id: Any, *_: Any, hlo: Hlo) -> list:
    """Tells JAX the shapes and types of the primitive's outputs."""
    sharding = NamedSharding(replica_id.sharding.mesh, REPLICATED)
    return [
        jax.core.ShapedArray(shape, jax.dtypes.canonicalize_dtype(dtype), sharding=sharding)
        for shape, dtype in hlo.results + hlo.captured
    ]


def _lower(context: Any, *operands: ir.Value, hlo: Hlo) -> list[ir.Value]:
    """Merges the step into the module that JAX is building, and emits a call to it."""
    module = as_stablehlo(hlo.program, partitioned=True)
    signature = ir.SymbolTable(module.operation)["main"].type
    outer = context.module_context
    name = mlir.merge_mlir_modules(outer.module, "step", module, dst_symtab=outer.symbol_table)
    # Types must be converted, since JAX holds 64-bit integers, such as the step, in 32 bits.
    inputs = [
        _convert(operand, input_type)
        for operand, input_type in zip(operands, signature.inputs, strict=False)
    ]
    call = func.CallOp(signature.results, ir.FlatSymbolRefAttr.get(name), inputs)
    outputs = []
    for value, expected in zip(call.results, context.avals_out, strict=False):
        output_type = ir.RankedTensorType.get(expected.shape, mlir.dtype_to_ir_type(expected.dtype))
        outputs.append(_convert(value, output_type))
    return outputs


def _convert(value: ir.Value, to_type: ir.Type) -> ir.Value:
    return value if value.type == to_type else stablehlo.convert(to_type, value)


_tensorflow_step = Primitive("tensorflow_step")
_tensorflow_step.multiple_results = True
_tensorflow_step.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_tensorflow_step, _lower)  # For every platform.


def as_stablehlo(program: bytes, partitioned: bool) -> ir.Module:
    """Converts serialised HLO to a StableHLO module, in the current MLIR context.

    Set `partitioned` for JAX, whose devices are what XLA calls partitions, and not replicas.
    """
    module = ir.Module.parse(hlo_to_stablehlo(program))

    def rewrite(op: ir.Operation) -> ir.WalkResult:
        is_custom_call = op.name == "stablehlo.custom_call"
        if op.name == "mhlo.copy":  # StableHLO has no copy. The compiler adds those that it needs.
            _replace(op, op.operands[0])
        elif is_custom_call and op.opview.call_target_name.value == _PLACEHOLDER_SUM:
            _replace(op, _all_reduce(op, partitioned))
        return ir.WalkResult.ADVANCE

    module.operation.walk(rewrite)
    # TensorFlow's names contain a counter, which would make every compilation cache lookup miss.
    ir.SymbolTable.set_symbol_name(module.operation, "step")
    for number, function in enumerate(module.body):
        old_name = function.name.value
        if old_name != "main":
            ir.SymbolTable.replace_all_symbol_uses(old_name, f"part{number}", module.operation)
            ir.SymbolTable.set_symbol_name(function, f"part{number}")
    return module


def _replace(op: ir.Operation, value: ir.Value) -> None:
    op.result.replace_all_uses_with(value)
    op.erase()


def _all_reduce(placeholder: ir.Operation, partitioned: bool) -> ir.Value:
    """Inserts the all-reduce that a placeholder stands for, and returns its result."""
    groups = np.array(json.loads(placeholder.attributes["backend_config"].value), np.int64)
    with ir.InsertionPoint(placeholder), placeholder.location:
        total = stablehlo.AllReduceOp(
            [placeholder.result.type],
            list(placeholder.operands),
            ir.DenseIntElementsAttr.get(groups),
            channel_handle=stablehlo.ChannelHandle.get(1, 1) if partitioned else None,
            use_global_device_ids=partitioned or None,
        )
        scalar = ir.RankedTensorType.get([], placeholder.result.type.element_type)
        body = total.regions[0].blocks.append(scalar, scalar)
        with ir.InsertionPoint(body):
            stablehlo.return_([stablehlo.add(*body.arguments)])
    return total.result
