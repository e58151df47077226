"""A pipeline that never stalls, and the arithmetic that its stages share."""

from collections.abc import Callable

from amaranth import Const, Module, Mux, Shape, Signal, Value

from hwgen.network.nodes import get_integer_range
from hwgen.network.ranges import TensorType

Values = list[Value]


class RegisterPipeline:
    """Tracks the `valid` bit of each stage while registers are added one stage at a time.

    There are no enables: an engine starts a beat only when its output FIFO has space for it.
    """

    def __init__(self, m: Module, valid: Value) -> None:
        self.m = m
        self.latency = 0
        self._valids = [valid]

    @property
    def valid(self) -> Value:
        return self._valids[-1]

    def get_early_valid(self, cycles: int) -> Value:
        """High `cycles` before `valid` is, to start a memory read in time."""
        return self._valids[-1 - cycles]

    def restart(self, valid: Value) -> None:
        """Continue from this stage with the beats that `valid` marks."""
        self._valids = [valid]

    def step(self, **groups: Values) -> list[Values]:
        """Advance a stage, and return each group of values as registers named after it."""
        self.latency += 1
        valid = Signal(name=f"valid{self.latency}")
        self.m.d.sync += valid.eq(self.valid)
        self._valids.append(valid)
        return [
            [register_signal(self.m, value, f"{name}{lane}") for lane, value in enumerate(values)]
            for name, values in groups.items()
        ]

    def wait(self, cycles: int) -> None:
        for _ in range(cycles):
            self.step()


def register_signal(m: Module, value: Value, name: str) -> Value:
    """`value` a cycle later. Data needs no reset, and a constant needs no register."""
    value = Value.cast(value)
    if isinstance(value, Const):
        return value
    register = Signal(value.shape(), name=name, reset_less=True)
    m.d.sync += register.eq(value)
    return register


def name_signal(m: Module, value: Value, name: str) -> Value:
    """`value` on a wire called `name`."""
    wire = Signal(Value.cast(value).shape(), name=name)
    m.d.comb += wire.eq(value)
    return wire


def delay_data(m: Module, value: Value, cycles: int, name: str) -> Value:
    """`value` `cycles` later, through registers with no reset."""
    for stage in range(cycles):
        value = register_signal(m, value, f"{name}_stage{stage}")
    return value


def delay_signal(m: Module, flag: Value, cycles: int, name: str, init: int = 0) -> Value:
    """A control bit `cycles` later; a reset sets every stage to `init`."""
    for stage in range(cycles):
        delayed = Signal(name=f"{name}{stage}", init=init)
        m.d.sync += delayed.eq(flag)
        flag = delayed
    return flag


def map_lanes(function: Callable[..., Value], *operands: Values) -> Values:
    return [function(*lane) for lane in zip(*operands, strict=True)]


def get_value_shape(tensor_type: TensorType) -> Shape:
    return Shape(tensor_type.bits, tensor_type.signed)


def cast(value: Value, shape: Shape) -> Value:
    """`value` truncated or extended to `shape`. A value that does not fit wraps around."""
    value = Value.cast(value)
    if len(value) < shape.width:
        value = value | Const(0, Shape(shape.width, value.shape().signed))
    return value[: shape.width].as_signed() if shape.signed else value[: shape.width]


def split_word(word: Value, shape: Shape, pitch: int | None = None) -> Values:
    """The values of `shape` that lie every `pitch` bits in `word`."""
    starts = range(0, len(word), pitch or shape.width)
    return [cast(word[start : start + shape.width], shape) for start in starts]


def multiply(value: Value, factor: Value) -> Value:
    """A product that is only a shift where the factor is a constant power of two."""
    if not isinstance(factor, Const) or abs(factor.value).bit_count() > 1:
        return value * factor
    if factor.value == 0:
        return Const(0)
    shifted = value.shift_left(abs(factor.value).bit_length() - 1)
    return shifted if factor.value > 0 else -shifted


def saturate(value: Value, bits: int) -> Value:
    """The signed `bits`-bit value nearest to `value`."""
    shape = Shape(bits, signed=True)
    if not value.shape().signed:
        value = cast(value, Shape(len(value) + 1, signed=True))
    if len(value) <= bits:
        return cast(value, shape)
    low, high = get_integer_range(bits)
    high_bits = value[bits - 1 :]
    limit = Mux(value[-1], Const(low, shape), Const(high, shape))
    return Mux(high_bits.all() | ~high_bits.any(), cast(value, shape), limit)


def select(options: list[Value], index: Value) -> Value:
    """`options[index]`, as a tree of multiplexers."""
    for bit in range((len(options) - 1).bit_length()):
        pairs = [options[start : start + 2] for start in range(0, len(options), 2)]
        options = [Mux(index[bit], *pair[::-1]) if len(pair) == 2 else pair[0] for pair in pairs]
    return options[0]
