"""The bus from the control registers to every loadable bank, and the trees that return to them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from amaranth import Const, Module, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from hwgen.hardware.gateware.pipeline import register_signal
from hwgen.hardware.planner.memory_geometry import BANK_ROWS
from hwgen_common.formats.registers import ROW_BITS

BANK_BITS = 20
ROW_ADDRESS_BITS = (BANK_ROWS - 1).bit_length()
# An upper bound on the cycles from a request to its response, and from a read to its error flag.
MAX_BUS_LATENCY = 28
LUT_INPUTS = 6


class LoadRequest(NamedTuple):
    """`bank` settles some cycles before the other fields are used. They may change every cycle.

    While `fetch` is high, every memory reads `row`, and only `bank` responds. The response has the
    row's cells in its low ROW_BITS, and `tag` above them.
    """

    bank: Value
    row: Value
    data: Value
    store: Value
    fetch: Value
    tag: Value


LOAD_BUS = wiring.Signature(
    {
        "bank": Out(BANK_BITS),
        "row": Out(ROW_ADDRESS_BITS),
        "data": Out(ROW_BITS),
        "store": Out(1),
        "fetch": Out(1),
        "tag": Out(1),
        "response": In(ROW_BITS + 1),
    }
)


def register_request(m: Module, bus: wiring.PureInterface, name: str) -> LoadRequest:
    fields = LoadRequest._fields
    return LoadRequest(*(register_signal(m, getattr(bus, f), f"{name}_{f}") for f in fields))


def reduce_pipelined(
    m: Module, words: Sequence[Value], combine: Callable[[Value, Value], Value], name: str
) -> tuple[Value, int]:
    """`words` combined in stages of one LUT level, and the number of stages. 0 if it is empty."""

    def combine_all(group: Sequence[Value]) -> Value:
        half = len(group) // 2
        return combine(combine_all(group[:half]), combine_all(group[half:])) if half else group[0]

    stage_count = 0
    while len(words) > 1:
        groups = [words[start : start + LUT_INPUTS] for start in range(0, len(words), LUT_INPUTS)]
        words = [
            register_signal(m, combine_all(group), f"{name}{stage_count}_{index}")
            for index, group in enumerate(groups)
        ]
        stage_count += 1
    return words[0] if words else Const(0), stage_count
