"""Differentiable forms of the nodes that store no parameters."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hwgen.network.nodes import Add, BinaryNode, Concat, Multiply, Pool, Remap


def apply_pool(node: Pool, images: Tensor) -> Tensor:
    if any(node.padding):
        rows, columns = node.padding
        padding_value = -torch.inf if node.kind == "max" else 0.0
        images = functional.pad(images, (columns, columns, rows, rows), value=padding_value)
    if node.kind == "max":
        return functional.max_pool2d(images, node.kernel, node.stride)
    return functional.avg_pool2d(images, node.kernel, node.stride, divisor_override=1)


def apply_binary(node: BinaryNode, left: Tensor, right: Tensor) -> Tensor:
    """Combine [step·sample, ...] values. An operand that is constant over time holds one step."""
    row_count = max(len(left), len(right))
    left, right = (
        values if len(values) == row_count else torch.cat([values] * (row_count // len(values)))
        for values in (left, right)
    )
    match node:
        case Add():
            return left + right
        case Multiply():
            return left * right
        case Concat():
            return torch.cat([left, right], dim=1)
    raise TypeError(f"{node.name}: {type(node).__name__} has no differentiable form")


class QatRemap(nn.Module):
    rows: Tensor
    columns: Tensor

    def __init__(self, node: Remap) -> None:
        super().__init__()
        self.node = node
        # `forward` prepends a row and a column of zeros, which index −1 then selects.
        self.register_buffer("rows", torch.tensor(node.rows) + 1, persistent=False)
        self.register_buffer("columns", torch.tensor(node.columns) + 1, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        padded = functional.pad(images, (1, 0, 1, 0))
        return padded.index_select(2, self.rows).index_select(3, self.columns)

    def export_node(self) -> Remap:
        return self.node
