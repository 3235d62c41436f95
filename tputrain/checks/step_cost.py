"""Estimates a step's FLOPs, memory and time from its HLO program, without a compiler.

Only convolutions and matrix multiplications are counted. They are nearly all of a model's
arithmetic. The compiler fuses most other ops into them, so the tensors that they read and write
are also most of its memory use and memory traffic.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tensorflow.compiler.xla.service import hlo_pb2

# These two ratios are fitted to libtpu's figures in docs/preflight.md.
# Activations saved for the backward pass, as a share of the bytes that this pass reads and writes.
_SAVED_ACTIVATION_RATIO = 0.36
# Peak memory, as a multiple of the bytes of the largest op.
_PEAK_TO_LARGEST_OP_RATIO = 1.25
# The compiler's figure for memory may be this many times the estimate.
_SAFETY_FACTOR = 1.25


class MatrixOp(NamedTuple):
    """One convolution or matrix multiplication."""

    flops: float  # A multiply-add counts as two.
    bytes: int  # The size of its operands and its result.
    repeats: int  # How many times it runs in one step.
    is_backward: bool


class StepCost(NamedTuple):
    """The cost of one step on one core."""

    batch_size: int  # Per core.
    ops: list[MatrixOp]
    argument_bytes: int  # The weights, the optimizer's state and the batch.

    @property
    def flops(self) -> float:
        return sum(op.flops * op.repeats for op in self.ops)

    @property
    def activation_bytes(self) -> int:
        backward_bytes = sum(op.bytes for op in self.ops if op.is_backward)
        largest_op_bytes = max((op.bytes for op in self.ops), default=0)
        saved = _SAVED_ACTIVATION_RATIO * backward_bytes
        peak = _PEAK_TO_LARGEST_OP_RATIO * largest_op_bytes
        return round(max(saved, peak))

    @property
    def estimated_hbm_bytes(self) -> int:
        return self.argument_bytes + self.activation_bytes

    def likely_fits(self, hbm_bytes: int, batch_factor: float = 1) -> bool:
        """Whether the step should fit in `hbm_bytes`, with a batch `batch_factor` times larger."""
        needed = self.argument_bytes + batch_factor * self.activation_bytes
        return _SAFETY_FACTOR * needed <= hbm_bytes

    def roofline_seconds(self, flops_per_second: float, bytes_per_second: float) -> float:
        """The shortest possible time: each op is limited by arithmetic or by memory bandwidth."""
        op_seconds = sum(
            op.repeats * max(op.flops / flops_per_second, op.bytes / bytes_per_second)
            for op in self.ops
        )
        return self.argument_bytes / bytes_per_second + op_seconds


def from_hlo(hlo: bytes, batch_size: int, accum_steps: int = 1) -> StepCost:
    """Counts the ops of a serialised HLO module. Its while loop runs `accum_steps` times."""
    module = hlo_pb2.HloModuleProto.FromString(hlo)
    computations = {computation.id: computation for computation in module.computations}

    def matrix_ops(computation_id: int, repeats: int) -> Iterator[MatrixOp]:
        ops = _live_ops(computations[computation_id])
        for op in ops.values():
            if op.opcode in ("convolution", "dot"):
                left, right = [ops[operand_id].shape for operand_id in op.operand_ids]
                outputs = math.prod(op.shape.dimensions)
                yield MatrixOp(
                    flops=2 * outputs * _multiply_adds_per_output(op, left, right),
                    bytes=_num_bytes(left) + _num_bytes(right) + _num_bytes(op.shape),
                    repeats=repeats,
                    is_backward="gradient" in op.metadata.op_name,
                )
            inner_repeats = accum_steps if op.opcode == "while" else repeats
            for called_id in op.called_computation_ids:
                yield from matrix_ops(called_id, inner_repeats)

    argument_bytes = sum(_num_bytes(shape) for shape in module.host_program_shape.parameters)
    return StepCost(batch_size, list(matrix_ops(module.entry_computation_id, 1)), argument_bytes)


def _live_ops(computation: Any) -> dict[int, Any]:
    """Returns the ops that the result depends on, by id. The compiler removes the others.

    In a loop's body, TensorFlow 2.15 leaves unused gradients, such as those of the input images.
    """
    ops = {op.id: op for op in computation.instructions}
    live_ids = set()
    to_visit = [computation.root_id]
    while to_visit:
        op_id = to_visit.pop()
        if op_id not in live_ids:
            live_ids.add(op_id)
            to_visit.extend(ops[op_id].operand_ids)
    return {op_id: op for op_id, op in ops.items() if op_id in live_ids}


def _multiply_adds_per_output(op: Any, left_shape: Any, right_shape: Any) -> float:
    if op.opcode == "dot":
        axes = op.dot_dimension_numbers.lhs_contracting_dimensions
        return math.prod(left_shape.dimensions[axis] for axis in axes)
    kernel_shape = right_shape.dimensions
    output_channels = kernel_shape[op.convolution_dimension_numbers.kernel_output_feature_dimension]
    # The gradient of a strided convolution dilates its input with zeros, which cost nothing.
    dilation = math.prod(axis.base_dilation for axis in op.window.dimensions)
    return math.prod(kernel_shape) / output_channels / dilation


def _num_bytes(shape: Any) -> int:
    element_types = shape.DESCRIPTOR.fields_by_name["element_type"].enum_type.values_by_number
    # A type's name has its bits, as in BF16 or U8. PRED, the boolean type, takes one byte.
    digits = re.search(r"\d+", element_types[shape.element_type].name)
    bits = int(digits[0]) if digits else 8
    return math.prod(shape.dimensions) * bits // 8
