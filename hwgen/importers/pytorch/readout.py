"""Separating a module's result into one output per step and the decoder that joins them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from hwgen.errors import HwgenError
from hwgen.importers.pytorch.operations import (
    LayoutError,
    Operand,
    TracedOperation,
    describe_module,
)
from hwgen.importers.pytorch.provenance import OperationTable

Join = Literal["sum", "mean", "max", "last"]
Activation = Literal["none", "softmax", "log_softmax"]

_SCALING_SITE = "readout"
_JOIN_RULE = "the module's result must be the sum, mean, maximum or last of all of its steps"


@dataclass(frozen=True, eq=False)
class TracedReadout:
    """The result is activation(join(step_activation(gain · output))).

    `join` is None if the module returns every step.
    """

    outputs: list[Operand]
    join: Join | None
    gain: float = 1.0
    step_activation: Activation = "none"
    activation: Activation = "none"


def find_readout(rows: Sequence[Operand], table: OperationTable, steps: int) -> TracedReadout:
    """`rows` are the result for one sample: one per step, or a single one."""
    if len(rows) == steps:
        outputs, step_activation = _remove_activation(rows)
        return TracedReadout(outputs, None, step_activation=step_activation)
    if len(rows) != 1:
        raise LayoutError(f"it returns {len(rows)} results per sample for {steps} steps")
    (row,), activation = _remove_activation(rows)
    splitter = _StepSplitter(table, steps)
    outputs = splitter.split_operand(row)
    if len(splitter.joins) != 1:
        raise HwgenError(_JOIN_RULE)
    (join,) = splitter.joins
    if join == "mean" and splitter.nonlinear_operation:
        operation = splitter.nonlinear_operation
        raise HwgenError(
            f"{describe_module(operation.label)} applies {operation.operator} after adding up the "
            "steps, where only linear layers and a softmax can run"
        )
    if join != "mean":
        outputs, step_activation = _remove_activation(outputs)
        return TracedReadout(outputs, join, 1, step_activation, activation)
    gain = 1.0
    if splitter.is_sum:
        join, gain = "sum", 1 / steps
    # A sum or a mean of probabilities has the factor that `_StepSplitter` put in front of it.
    scaled = [output.get_whole_operation() for output in outputs]
    if all(operation is not None and operation.site == _SCALING_SITE for operation in scaled):
        terms = [operation.operands[0] for operation in scaled if operation is not None]
        outputs, step_activation = _remove_activation(terms)
        return TracedReadout(outputs, join, 1, step_activation, activation)
    return TracedReadout(outputs, join, gain, "none", activation)


def _remove_activation(rows: Sequence[Operand]) -> tuple[list[Operand], Activation]:
    operations = [operation for row in rows if (operation := row.get_whole_operation())]
    activations: tuple[Activation, ...] = ("softmax", "log_softmax")
    for activation in activations:
        if len(operations) == len(rows) and all(item.operator == activation for item in operations):
            return [operation.operands[0] for operation in operations], activation
    return list(rows), "none"


class _StepSplitter:
    """Moves the operations that follow the join of the steps in front of it.

    A linear operation commutes with a mean, so a sum becomes the mean of `steps` times each term.
    """

    def __init__(self, table: OperationTable, steps: int) -> None:
        self._table, self._steps = table, steps
        self._split_operations: dict[TracedOperation, list[Operand]] = {}
        self.joins: set[Join] = set()
        self.is_sum = True
        self.nonlinear_operation: TracedOperation | None = None

    def split_operand(self, operand: Operand) -> list[Operand]:
        part_steps = [self._split_operation(part.operation) for part in operand.parts]
        if operand.get_whole_operation():
            return [replace(step, shape=operand.shape) for step in part_steps[0]]
        return [
            replace(
                operand,
                parts=tuple(
                    replace(part, operation=steps[step].parts[0].operation)
                    for part, steps in zip(operand.parts, part_steps, strict=True)
                ),
            )
            for step in range(self._steps)
        ]

    def _split_operation(self, operation: TracedOperation) -> list[Operand]:
        if operation not in self._split_operations:
            steps = self._find_steps(operation)
            self._split_operations[operation] = [Operand.from_operation(step) for step in steps]
        return self._split_operations[operation]

    def _find_steps(self, operation: TracedOperation) -> list[TracedOperation]:
        if operation.operator == "input" and operation.step is None:
            return [operation] * self._steps
        if terms := self._list_step_terms(operation):
            self.joins.add("mean" if operation.operator == "add" else "max")
            factor = 1.0
            if operation.operator == "add":
                factor = operation.options["coefficients"][-1] * self._steps
                self.is_sum &= factor == self._steps
            scaling = replace(operation, operator="mul", site=_SCALING_SITE, options={})
            constant = Operand(operation.shape, (), np.array([factor]))
            return [replace(scaling, operands=(term, constant)) for term in terms]
        peers = self._table.by_site[operation.site]
        if len(peers) == self._steps and peers[-1] is operation:
            self.joins.add("last")
            return peers
        if operation.operator == "input":
            raise LayoutError(f"its result reads the input frame of step {operation.step}")
        if operation.operator == "neuron" or len(peers) >= self._steps:
            raise HwgenError(_JOIN_RULE)
        self.is_sum &= operation.operator != "mul"
        if not operation.is_linear:
            self.nonlinear_operation = operation
        operand_steps = [self.split_operand(operand) for operand in operation.operands]
        return [replace(operation, operands=step) for step in zip(*operand_steps, strict=True)]

    def _list_step_terms(self, operation: TracedOperation) -> list[Operand] | None:
        """The term of each step, if `operation` ends a sum or a maximum over all steps."""
        if operation.operator not in ("add", "maximum"):
            return None
        terms, pending = [], list(operation.operands)
        while pending:
            term = (operand := pending.pop()).get_whole_operation()
            if term is not None and term.site == operation.site:
                pending += term.operands
            else:
                terms.append(operand)
        terms.reverse()
        # An accumulator starts from a constant zero.
        zeros = [term for term in terms if not term.parts and not term.constants.any()]
        if zeros and len(terms) == self._steps + 1:
            terms.remove(zeros[0])
        operators = {part.operation.operator for term in terms for part in term.parts[:1]}
        has_equal_weights = len(set(operation.options.get("coefficients", [1]))) == 1
        is_join = len(terms) == self._steps and terms[-1].parts and len(operators) == 1
        return terms if is_join and has_equal_weights else None
