"""A module's syntax tree, which both languages print. It is immutable, so equal modules merge."""

from typing import NamedTuple

from hwgen.hardware.hdl.netlist import Direction, ParameterValue

AttributeList = tuple[tuple[str, int | str], ...]

_MIN_CASE_BRANCHES = 3


class HdlExpression(NamedTuple):
    """`operator` is one of `OperationCell`'s, or one of the following.

    `constant` has `value`. `signal` is the whole of `name`, and `slice` starts at its bit `value`.
    `read` indexes the memory `name`, of `value` rows. `concatenate` has its low operand first.
    `repeat` fills `width` with one bit, and `extend` with zeros or, if `signed`, the sign bit.
    """

    operator: str
    width: int
    operands: tuple["HdlExpression", ...] = ()
    name: str = ""
    value: int = 0
    signed: bool = False


class HdlAssignment(NamedTuple):
    target: HdlExpression  # a `signal`, a `slice`, a `read`, or a `row_slice` of a `read`
    value: HdlExpression


class HdlConditional(NamedTuple):
    branches: tuple[tuple[HdlExpression, tuple["HdlStatement", ...]], ...]
    otherwise: tuple["HdlStatement", ...] = ()

    def find_case_subject(self) -> HdlExpression | None:
        """Return the vector that several branches compare with distinct constants, if all do."""
        conditions = [condition for condition, _ in self.branches]
        if len(conditions) < _MIN_CASE_BRANCHES or any(c.operator != "==" for c in conditions):
            return None
        subjects, choices = (
            set(side) for side in zip(*(c.operands for c in conditions), strict=True)
        )
        if len(subjects) > 1 or len(choices) < len(conditions):
            return None
        (subject,) = subjects
        is_case = subject.operator == "signal" and all(c.operator == "constant" for c in choices)
        return subject if is_case else None


HdlStatement = HdlAssignment | HdlConditional


class HdlSignal(NamedTuple):
    """A port, a register (it has `initial_value`), or a wire (it may have `value`)."""

    name: str
    width: int
    direction: Direction | None = None
    initial_value: int | None = None
    value: HdlExpression | None = None
    attributes: AttributeList = ()


class HdlMemory(NamedTuple):
    name: str
    width: int
    initial_rows: tuple[int, ...]
    index_name: str  # of the loop that initialises it
    attributes: AttributeList


class HdlProcess(NamedTuple):
    """With `asynchronous_reset`, `body` is one conditional whose first branch is the reset."""

    clock: HdlExpression
    body: tuple[HdlStatement, ...]
    asynchronous_reset: HdlExpression | None = None
    is_redundant: bool = False  # synthesis must not merge its registers
    title: str = ""


class HdlConnection(NamedTuple):
    port: str
    direction: Direction
    value: HdlExpression


class HdlInstance(NamedTuple):
    name: str
    module: str
    parameters: tuple[tuple[str, ParameterValue], ...]
    connections: tuple[HdlConnection, ...]
    attributes: AttributeList


class HdlModule(NamedTuple):
    ports: tuple[HdlSignal, ...]
    signals: tuple[HdlSignal, ...]  # each after those that its `value` reads
    memories: tuple[HdlMemory, ...]
    assignments: tuple[HdlAssignment, ...]
    processes: tuple[HdlProcess, ...]
    instances: tuple[HdlInstance, ...]
    generated_names: tuple[str, ...]  # of the signals that the gateware did not name
    keep_hierarchy: bool

    def list_signal_names(self) -> list[str]:
        return [s.name for s in self.ports + self.signals] + [
            memory.name for memory in self.memories
        ]
