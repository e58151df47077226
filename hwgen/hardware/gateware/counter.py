"""Counters whose end is a register, so that nests of them stay shallow."""

from amaranth import Const, Module, Shape, Signal, Value
from amaranth.hdl import ShapeLike


class Counter:
    """Counts 0 to `size` − 1 on each cycle with `advance`, and starts again.

    `last` is high on the final count; `wraps` also needs `advance`, and drives an outer counter.
    """

    def __init__(self, m: Module, name: str, size: int, advance: Value) -> None:
        self._m, self._name, self._size, self._advance = m, name, size, advance
        self.last = Const(1) if size == 1 else Signal(name=f"{name}_last")
        self.wraps = advance & self.last
        self.value = self.add_scaled(1, range(size), name=name)
        if size > 1:
            with m.If(advance):
                m.d.sync += self.last.eq(self.value == size - 2)

    def add_scaled(
        self, stride: int, shape: ShapeLike, *, start: int = 0, name: str | None = None
    ) -> Value:
        """A register that holds `start` + `stride` × the count, with no multiplier."""
        if self._size == 1:
            return Const(start)
        m = self._m
        value = Signal(
            shape, init=Const(start, Shape.cast(shape)).value, name=name or f"{self._name}_offset"
        )
        with m.If(self.wraps):
            m.d.sync += value.eq(start)
        with m.Elif(self._advance):
            m.d.sync += value.eq(value + stride)
        return value
