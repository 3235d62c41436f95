"""Counts the work in a step's HLO, with no compiler: its convolutions and matrix products.

They are nearly all of a model's arithmetic. The compiler fuses most other ops into them, so what
they read and write is also the bulk of its memory and of its memory traffic.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tensorflow.compiler.xla.service import hlo_pb2

# These two are fitted to libtpu's figures in docs/preflight.md.
_KEPT = 0.36  # Bytes that wait for the backward pass, to each byte that it reads or writes.
_LIVE = 1.25  # Bytes in use at once, to each byte of the largest product.
_MARGIN = 1.25  # By which the compiler's figure may pass the estimate.


class Product(NamedTuple):
    flops: float  # Two to a multiply-add.
    bytes: int  # Of its operands and its result.
    repeats: int
    is_backward: bool


class Work(NamedTuple):
    """Of one step, on one core."""

    images: int
    products: list[Product]
    argument_bytes: int  # The weights, the optimizer's state and the batch.

    @property
    def flops(self) -> float:
        return sum(each.flops * each.repeats for each in self.products)

    @property
    def estimated_hbm_bytes(self) -> int:
        kept = _KEPT * sum(each.bytes for each in self.products if each.is_backward)
        live = _LIVE * max((each.bytes for each in self.products), default=0)
        return self.argument_bytes + round(max(kept, live))

    def likely_fits(self, hbm_bytes: int, growth: float = 1) -> bool:
        """With `growth` times the images."""
        activations = self.estimated_hbm_bytes - self.argument_bytes
        return _MARGIN * (self.argument_bytes + growth * activations) <= hbm_bytes

    def least_seconds(self, flops_per_second: float, bytes_per_second: float) -> float:
        """The roofline: each product takes as long as its arithmetic or its memory traffic."""
        return self.argument_bytes / bytes_per_second + sum(
            each.repeats * max(each.flops / flops_per_second, each.bytes / bytes_per_second)
            for each in self.products
        )


def count(hlo: bytes, images: int, passes: int = 1) -> Work:
    """`passes` is how often the step's outermost loop runs."""
    module = hlo_pb2.HloModuleProto.FromString(hlo)
    computations = {each.id: each for each in module.computations}

    def products(number: int, repeats: int) -> Iterator[Product]:
        ops = _live_ops(computations[number])
        for op in ops.values():
            if op.opcode in ("convolution", "dot"):
                shapes = [ops[operand].shape for operand in op.operand_ids]
                flops = 2 * math.prod(op.shape.dimensions) * _terms(op, *shapes)
                size = sum(map(_bytes, [*shapes, op.shape]))
                yield Product(flops, size, repeats, "gradient" in op.metadata.op_name)
            for called in op.called_computation_ids:
                yield from products(called, passes if op.opcode == "while" else repeats)

    arguments = sum(map(_bytes, module.host_program_shape.parameters))
    return Work(images, list(products(module.entry_computation_id, 1)), arguments)


def _live_ops(computation: Any) -> dict[int, Any]:
    """The ops that the result depends on, by id. The compiler drops the others.

    In a loop's body, TensorFlow 2.15 leaves gradients that nothing uses, such as the images'.
    """
    ops = {op.id: op for op in computation.instructions}
    live, waiting = set(), [computation.root_id]
    while waiting:
        number = waiting.pop()
        if number not in live:
            live.add(number)
            waiting.extend(ops[number].operand_ids)
    return {number: op for number, op in ops.items() if number in live}


def _terms(op: Any, left: Any, right: Any) -> float:
    """How many products add up to one element of the result."""
    if op.opcode == "dot":
        axes = op.dot_dimension_numbers.lhs_contracting_dimensions
        return math.prod(left.dimensions[axis] for axis in axes)
    outputs = right.dimensions[op.convolution_dimension_numbers.kernel_output_feature_dimension]
    # A strided convolution's gradient spreads its input out with zeros, which cost nothing.
    spread = math.prod(axis.base_dilation for axis in op.window.dimensions)
    return math.prod(right.dimensions) / outputs / spread


def _bytes(shape: Any) -> int:
    name = shape.DESCRIPTOR.fields_by_name["element_type"].enum_type.values_by_number
    bits = re.search(r"\d+", name[shape.element_type].name)  # BF16, U8; PRED has a byte.
    return math.prod(shape.dimensions) * (int(bits[0]) if bits else 8) // 8
