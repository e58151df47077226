"""Rolling a trace's steps back into a loop.

Starting from the output, the operations that do the same job on successive steps form a signal.
An operand that is constant on the first k steps, and then follows a signal, is that signal
delayed by k steps.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from hwgen.errors import HwgenError
from hwgen.importers.expressions import merge_steps
from hwgen.importers.pytorch.operations import (
    LayoutError,
    Operand,
    OperandPart,
    TracedOperation,
    describe_module,
)
from hwgen.network.ranges import TensorShape

# These become neurons, so a delay can refer to them before they are converted.
NEURON_OPERATORS = ("neuron", "gt", "ge")


@dataclass(eq=False)
class Signal:
    """One operation per step. A signal that is only read with a delay lacks its last steps."""

    operations: list[TracedOperation]
    edges: list["SignalEdge"] = field(default_factory=list)

    @property
    def operation(self) -> TracedOperation:
        return self.operations[-1]

    def list_sources(self) -> Iterator["SignalSource"]:
        return (source for edge in self.edges for source in edge.sources)


@dataclass(frozen=True, eq=False)
class SignalSource:
    signal: Signal
    delay: int
    indices: np.ndarray | None


@dataclass(frozen=True, eq=False)
class SignalEdge:
    """An operand on every step. `constants` is [step, element], and either axis may be 1."""

    shape: TensorShape
    sources: list[SignalSource]
    constants: np.ndarray

    def get_whole_signal(self) -> Signal | None:
        """The signal that the edge passes on unchanged, if there is one."""
        if len(self.sources) != 1 or self.sources[0].delay or self.sources[0].indices is not None:
            return None
        return self.sources[0].signal


class SignalGraph:
    """The signals that the operands `outputs`, one per step, depend on.

    `neuron_steps` is the step of each operation of a library's neuron.
    """

    def __init__(
        self, outputs: Sequence[Operand], neuron_steps: Mapping[TracedOperation, int]
    ) -> None:
        self._neuron_steps = neuron_steps
        self._by_first_operation: dict[TracedOperation, list[Signal]] = defaultdict(list)
        self._pending: list[Signal] = []
        self.output = self._create_edge("", outputs)
        while self._pending:
            signal = self._pending.pop()
            steps = [_align_operands(operation, signal) for operation in signal.operations]
            label = signal.operation.label
            signal.edges = [self._create_edge(label, step) for step in zip(*steps, strict=True)]
        reachable = _find_ancestors([source.signal for source in self.output.sources])
        self.signals = sorted(reachable, key=lambda signal: signal.operations[0].order)
        self.registers = self._choose_registers()

    def _create_edge(self, label: str, operands: Sequence[Operand]) -> SignalEdge:
        sources, matched_count = [], 0
        for part in operands[-1].parts:
            operations = [_find_operation(operand, part) for operand in operands]
            delay = operations.count(None)
            delayed = [operation for operation in operations[delay:] if operation is not None]
            if len(delayed) + delay != len(operands):
                raise _create_operand_error(label, operands)
            matched_count += len(delayed)
            sources.append(SignalSource(self._get_signal(delayed), delay, part.indices))
        if matched_count != sum(len(operand.parts) for operand in operands):
            raise _create_operand_error(label, operands)
        constants = np.stack(np.broadcast_arrays(*(operand.constants for operand in operands)))
        return SignalEdge(operands[-1].shape, sources, merge_steps(constants))

    def _get_signal(self, operations: list[TracedOperation]) -> Signal:
        candidates = self._by_first_operation[operations[0]]
        for signal in candidates:
            if all(a is b for a, b in zip(signal.operations, operations, strict=False)):
                if len(operations) > len(signal.operations):
                    signal.operations = operations
                    self._pending.append(signal)
                break
        else:
            signal = Signal(operations)
            candidates.append(signal)
            self._pending.append(signal)
        for step, operation in enumerate(operations):
            if (source_step := self._neuron_steps.get(operation, operation.step)) in (None, step):
                continue
            if operation.operator == "input":
                raise LayoutError(f"step {step} reads the input frame of step {source_step}")
            raise HwgenError(
                f"step {step} reads what {describe_module(operation.label)} emits on step "
                f"{source_step}; only the result can combine steps, as the sum, mean, maximum "
                "or last of all of them"
            )
        return signal

    def _choose_registers(self) -> set[Signal]:
        """The signals that must be stored between steps, because they are part of a loop.

        A delay moves back through linear operations until it reaches a neuron. It stops earlier
        at a nonlinear operation, and at a signal that depends on itself with no neuron between.
        """
        registers: set[Signal] = set()

        def is_stateless(signal: Signal) -> bool:
            return signal.operation.operator not in NEURON_OPERATORS and signal not in registers

        def is_in_loop(signal: Signal, may_pass: Callable[[Signal], bool]) -> bool:
            sources = [source.signal for source in signal.list_sources()]
            return signal in _find_ancestors(sources, may_pass)

        delayed = [s.signal for signal in self.signals for s in signal.list_sources() if s.delay]
        for signal in dict.fromkeys(delayed):
            if is_stateless(signal) and is_in_loop(signal, is_stateless):
                registers.add(signal)
        stops = _find_ancestors(
            delayed, lambda signal: signal.operation.is_linear and is_stateless(signal)
        )
        return registers | {
            signal
            for signal in stops
            if not signal.operation.is_linear
            and is_stateless(signal)
            and is_in_loop(signal, lambda _: True)
        }


def _find_ancestors(
    signals: Sequence[Signal], may_pass: Callable[[Signal], bool] = lambda _: True
) -> set[Signal]:
    ancestors, pending = set(), list(signals)
    while pending:
        if (signal := pending.pop()) not in ancestors:
            ancestors.add(signal)
            if may_pass(signal):
                pending += [source.signal for source in signal.list_sources()]
    return ancestors


def _find_operation(operand: Operand, pattern: OperandPart) -> TracedOperation | None:
    """The operation that fills the elements of `operand` which `pattern` fills."""
    for part in operand.parts:
        if _is_same_option(part.indices, pattern.indices):
            return part.operation
    return None


def _align_operands(operation: TracedOperation, signal: Signal) -> tuple[Operand, ...]:
    """The operands of one step, in the form that they have on the signal's last step."""
    last = signal.operation
    if last.operator == "add" and operation.site != last.site:
        # The first step of a loop may skip the addition of a state that does not exist yet.
        operands = [Operand(operand.shape) for operand in last.operands]
        for index, operand in enumerate(last.operands):
            term = operand.get_whole_operation()
            is_unscaled = last.options["coefficients"][index] == 1
            if term is not None and term.site == operation.site and is_unscaled:
                operands[index] = replace(Operand.from_operation(operation), shape=operand.shape)
                return tuple(operands)
    form = (operation.operator, operation.size, len(operation.operands), operation.options.keys())
    if form != (last.operator, last.size, len(last.operands), last.options.keys()):
        raise _create_step_error(last.label)
    for key, value in last.options.items():
        if not _is_same_option(operation.options[key], value):
            raise HwgenError(
                f"{describe_module(last.label)} changes the {key} of its {last.operator} between "
                "steps; only gains and offsets can"
            )
    # Python evaluates `0 + tensor` as `tensor + 0`, as it does while a state is still a number.
    is_commutative = last.operator == "mul" or last.options.get("coefficients") == (1, 1)
    if is_commutative and not operation.operands[1].parts:
        site, first_site, second_site = (
            [part.operation.site for part in operand.parts]
            for operand in (operation.operands[0], *last.operands)
        )
        if site == second_site != first_site:
            return operation.operands[::-1]
    return operation.operands


def _is_same_option(first: object, second: object) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return first is second or np.array_equal(first, second, equal_nan=True)
    return type(first) is type(second) and first == second


def _create_operand_error(label: str, operands: Sequence[Operand]) -> HwgenError:
    sources = {part.operation for operand in operands for part in operand.parts}
    if len(sources) > 1:
        return _create_step_error(label)
    (source,) = sources
    return HwgenError(
        f"{describe_module(label)} reads another part of one {source.operator} of "
        f"{describe_module(source.label)} on each step; the hardware computes one step at a time, "
        "so write an operation along the step axis as a sum of delayed steps"
    )


def _create_step_error(label: str) -> HwgenError:
    return HwgenError(
        f"{describe_module(label)} does not run the same operations on every step, "
        "as the hardware does"
    )
