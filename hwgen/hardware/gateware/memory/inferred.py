"""The self-test of FIFOs, and the parity of lookup tables: the memories that components infer."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from amaranth import Cat, Instance, Module, Mux, Shape, Signal, Value
from amaranth.hdl import Fragment, MemoryInstance
from amaranth.lib import data, wiring
from amaranth.lib.memory import Memory

from hwgen.hardware.gateware.memory.load_bus import ROW_ADDRESS_BITS, reduce_pipelined
from hwgen.hardware.gateware.pipeline import name_signal, register_signal
from hwgen.hardware.planner.memory_geometry import BANK_ROWS, MemoryGeometry
from hwgen_common.formats.memory_records import BankExtent
from hwgen_common.formats.registers import FIRST_FIFO_BANK

# `bank` counts from the module's first. `store` writes `value` to every cell of `row`. The
# response to a `read` has a one in its lowest bit, and the row above it.
TEST_REQUEST = data.StructLayout(
    {
        "bank": FIRST_FIFO_BANK.bit_length() - 1,
        "row": ROW_ADDRESS_BITS,
        **dict.fromkeys(("value", "store", "read", "active"), 1),
    }
)


@dataclass(frozen=True)
class InferredMemoryOptions:
    tests_fifos: bool = False
    checks_tables: bool = False


class DieLink(NamedTuple):
    """Each function takes a named signal, and returns its value on the other die."""

    send: Callable[[Signal], Value]
    receive: Callable[[Signal], Value]


_SAME_DIE = DieLink(Value.cast, Value.cast)


class InferredMemories:
    """The Amaranth platform of one module, which Amaranth asks to implement each `Memory`.

    A writable memory gets a second access path for the March test, and a read-only one a parity
    bit. The module then has more `ports`, which the module above it connects, so that a component
    needs no code for either. `banks` lists the tested banks, with those of the module's instances.
    """

    def __init__(self, options: InferredMemoryOptions) -> None:
        self.ports: dict[str, tuple[wiring.Member, Signal]] = {}
        self.banks: list[BankExtent] = []
        self._options, self._m = options, Module()
        self._request = Signal(TEST_REQUEST, name="test_request", reset_less=True)
        self._was_read = Signal(name="test_was_read", reset_less=True)
        self._bank_owners: list[object] = []  # a memory, or an instance's response
        self._responses: list[Value] = []
        self._errors: list[Value] = []
        self._control: dict[str, Value] | None = None

    def get_memory(self, memory: Memory) -> MemoryInstance:
        instance = MemoryInstance(data=memory.data, attrs=memory.attrs)
        (read,) = memory.read_ports
        address, enable = read.addr, read.en
        if not memory.write_ports and self._options.checks_tables:
            self._check_parity(memory)
        write_indices = {}
        for write in memory.write_ports:
            port = {"addr": write.addr, "data": Value.cast(write.data), "en": write.en}
            if self._options.tests_fifos:
                is_selected, row, value, store = self._add_banks(memory)
                test = {"addr": row, "data": value.replicate(len(port["data"])), "en": store}
                port = {name: Mux(is_selected, test[name], port[name]) for name in port}
                address = Mux(is_selected, row, address)
                enable = enable if read.domain == "comb" else enable | is_selected
            write_indices[write] = instance.write_port(domain=write.domain, **port)
        transparent = tuple(write_indices[write] for write in read.transparent_for)
        instance.read_port(
            domain=read.domain, addr=address, data=read.data, en=enable, transparent_for=transparent
        )
        return instance

    def connect_instance(
        self, instance: Instance, inner: "InferredMemories", link: DieLink | None
    ) -> None:
        """Connect the `inner.ports` of an `instance` in this module."""
        m, link, number = self._m, link or _SAME_DIE, len(self.banks)
        if inner.banks:
            request = Signal(TEST_REQUEST.size, name=f"test_request{number}")
            bank_bits = len(self._request.bank)
            bank = register_signal(
                m, (self._request.bank - number)[:bank_bits], f"test_bank{number}"
            )
            m.d.comb += request.eq(Cat(bank, self._request.as_value()[bank_bits:]))
            response = Signal.like(inner.ports["test_response"][1], name=f"test_response{number}")
            instance.ports["test_request"] = link.send(request), "i"
            instance.ports["test_response"] = response, "o"
            self._responses.append(link.receive(response))
            self.banks += inner.banks
            self._bank_owners += [response] * len(inner.banks)
        if "table_error" in inner.ports:
            error = Signal(name=f"table{len(self._errors)}_error")
            instance.ports["table_error"] = error, "o"
            self._errors.append(link.receive(error))

    def connect_control(self, **signals: Value) -> None:
        """In the top module, `signals` replace the ports of the same names."""
        self._control = signals

    def complete_module(self, fragment: Fragment) -> None:
        """Add the shared logic to the module's elaborated `fragment`, and name the banks."""
        m = self._m
        if self.banks:
            request = self._add_port("test_request", wiring.In(TEST_REQUEST.size))
            m.d.sync += [self._request.eq(request), self._was_read.eq(self._request.read)]
            response = self._register_or(self._responses, "test_response")
            m.d.comb += self._add_port("test_response", wiring.Out(len(response))).eq(response)
            paths = dict(_list_paths(fragment, ()))
            for number, (bank, owner) in enumerate(zip(self.banks, self._bank_owners, strict=True)):
                path = paths[id(owner)] + (bank.memory,) * isinstance(owner, Signal)
                self.banks[number] = bank.model_copy(update={"memory": "_".join(path)})
        if self._errors:
            error = self._register_or(self._errors, "table_error")
            m.d.comb += self._add_port("table_error", wiring.Out(1)).eq(error)
        shared = Fragment.get(m, None)
        if self.banks or self._errors:
            fragment.add_subfragment(shared, "inferred_memories")

    def _add_port(self, name: str, member: wiring.Member) -> Value:
        if self._control is not None:
            return self._control[name]
        self.ports[name] = member, Signal(member.shape, name=name)
        return self.ports[name][1]

    def _register_or(self, words: list[Value], name: str) -> Value:
        word, stage_count = reduce_pipelined(self._m, words, operator.or_, f"{name}_stage")
        return word if stage_count else register_signal(self._m, word, f"{name}_stage")

    def _add_banks(self, memory: Memory) -> tuple[Value, Value, Value, Value]:
        """Whether the test addresses `memory`, and its row, value and write enable."""
        m, request, (read,) = self._m, self._request, memory.read_ports
        tag = request.read if read.domain == "comb" else self._was_read
        selections, pages = [], []
        for bank in MemoryGeometry(memory.depth, Shape.cast(memory.shape).width).list_banks():
            number = len(self.banks)
            is_selected = request.active & (request.bank == number)
            selections.append(register_signal(m, is_selected, f"test_bank{number}_selected"))
            pages.append(Mux(selections[-1], bank.first_row // BANK_ROWS, 0))
            cells = Value.cast(read.data)[bank.first_bit :][: bank.width]
            self._responses.append(Mux(selections[-1], Cat(tag, cells), 0))
            self.banks.append(BankExtent(memory="unnamed", **bank._asdict()))
            self._bank_owners.append(memory)
        # Equal names let identical FIFOs share one module.
        return (
            name_signal(m, Cat(selections).any(), "test_selected"),
            name_signal(
                m, Cat(request.row, reduce(operator.or_, pages))[: len(read.addr)], "test_row"
            ),
            name_signal(m, request.value, "test_value"),
            name_signal(m, request.store, "test_store"),
        )

    def _check_parity(self, table: Memory) -> None:
        m, (read,), name = self._m, table.read_ports, f"table{len(self._errors)}"
        mask = (1 << Shape.cast(table.shape).width) - 1
        bits = [(entry & mask).bit_count() % 2 for entry in table.init]
        m.submodules[f"{name}_parity"] = parity = Memory(shape=1, depth=table.depth, init=bits)
        parity_port = parity.read_port(domain=read.domain)
        m.d.comb += parity_port.addr.eq(read.addr)
        # Without this register, synthesis would prove that the parity is always even.
        self._errors.append(
            register_signal(m, Cat(read.data, parity_port.data), f"{name}_entry").xor()
        )


def _list_paths(fragment: Fragment, path: tuple[str, ...]) -> Iterator[tuple[int, tuple[str, ...]]]:
    """The `id` of each fragment's origin, and of each instance's response, with its path."""
    yield from ((id(origin), path) for origin in fragment.origins or ())
    if isinstance(fragment, Instance) and "test_response" in fragment.ports:
        yield id(fragment.ports["test_response"][0]), path
    for child, name, _ in fragment.subfragments:
        yield from _list_paths(child, (*path, name) if name else path)
