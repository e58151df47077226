"""The memories of one engine: its tables, its state buffers and its weight sources."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from amaranth import Cat, Const, Elaboratable, Module, Value
from amaranth.lib import wiring

from hwgen.hardware.gateware.memory.banks import BankFactory, WritePort
from hwgen.hardware.gateware.memory.component import Memory, ReadPort
from hwgen.hardware.gateware.memory.external import PrefetchControl
from hwgen.hardware.gateware.memory.load_bus import reduce_pipelined, register_request
from hwgen.hardware.gateware.memory.sum_check import compare_sums
from hwgen.hardware.gateware.pipeline import register_signal
from hwgen.hardware.planner.engine import Engine
from hwgen.hardware.planner.memory_geometry import StateBuffer
from hwgen.hardware.planner.memory_layout import (
    CHECKSUMS,
    MASKS,
    MemoryForm,
    MemoryTable,
    get_state_layout,
    list_prefetch_layouts,
    list_state_layouts,
)

__all__ = ["EngineMemories", "WeightRow", "WeightSource", "WritePort"]


class WeightRow(NamedTuple):
    weights: Value
    masks: Value | None


class EngineMemories:
    """Adds an engine's memories to its module `m`. Each read takes `latency` cycles.

    A read's `enable` is high when its row is used. `connect` must be the last call: it joins the
    memories to `port`, the engine's end of the buses that `MemorySystem` drives.
    """

    def __init__(
        self, m: Module, factory: BankFactory, engine: Engine, port: wiring.PureInterface | None
    ) -> None:
        self._m, self._factory, self._engine, self._port = m, factory, engine, port
        self._tables = [table for table in factory.memory_map.plan.tables if table.engine is engine]
        self._memories: list[Memory] = []
        self._checksums: dict[int, Value] = {}
        self._sum_error: Value | None = None
        self._members = port.signature.members if port else {}
        self._load = (
            register_request(m, port.load, "load") if port and "load" in self._members else None
        )
        self._checks_enabled = Const(1)
        if port and "checks_enabled" in self._members:
            self._checks_enabled = register_signal(m, port.checks_enabled, "checks_enabled")
        self.latency = engine.design.read_latency

    def read_table(
        self, table: MemoryTable, address: Value, enable: Value, *, zero_when_idle: bool = False
    ) -> Value:
        read = ReadPort(address, enable, zero_when_idle)
        data = self.add_memory(self._m, table.name, table.form, read)
        if table.field == CHECKSUMS:
            self._checksums[table.port] = data
        return data

    def add_buffer(
        self, m: Module, buffer: StateBuffer, address: Value, enable: Value, write: WritePort
    ) -> Value:
        """`m` may be that of one of the engine's submodules."""
        if len(write.data) != buffer.width:
            raise ValueError(f"{buffer} is written with {len(write.data)} bits")
        layout = get_state_layout(self._engine, buffer)
        return self.add_memory(m, layout.name, layout.form, ReadPort(address, enable), write)

    def add_memory(
        self, m: Module, name: str, form: MemoryForm, read: ReadPort, write: WritePort | None = None
    ) -> Value:
        memory = Memory(self._factory, name, form, read, write, self._load, self._checks_enabled)
        m.submodules[name.removeprefix(f"{self._engine.label}_")] = memory.module
        self._memories.append(memory)
        return memory.data

    def create_weight_source(self, port: int) -> "WeightSource":
        fields = ("weights", MASKS, CHECKSUMS)
        tables = [table for table in self._tables if table.port == port and table.field in fields]
        if region := self._factory.memory_map.external_regions.get(self._engine.index):
            assert self._port
            return ExternalWeightSource(
                self, tables, PrefetchControl(self._m, region, self._port.beats)
            )
        return WeightSource(self, tables)

    def check_sums(
        self, inputs: Sequence[Value], inputs_last: Value, sums: Sequence[Value], sums_valid: Value
    ) -> None:
        """Check the weighted sums, if the plan has checksums for this engine.

        `inputs` has each port's input on the cycle of its address, or 0. `inputs_last` marks the
        last cycle of a fold, and `sums` is a beat of the synapse's output.
        """
        if self._checksums:
            self._m.submodules.sum_check = m = Module()
            checksums = [self._checksums[port] for port in range(len(inputs))]
            self._sum_error = compare_sums(
                m, self._engine, checksums, inputs, inputs_last, sums, sums_valid
            )

    def connect(self) -> None:
        # An engine's submodules add their buffers when they are elaborated. An anonymous
        # submodule is elaborated after them.
        self._m.submodules += _MemoryPortLogic(self._build_port_logic)

    def _build_port_logic(self) -> Module:
        m, port = Module(), self._port
        memory_count = sum(not table.is_external for table in self._tables)
        memory_count += len(list_state_layouts(self._engine))
        if len(self._memories) != memory_count:
            raise RuntimeError(
                f"{self._engine.label} plans {memory_count} memories, and has {len(self._memories)}"
            )
        if self._checksums and self._sum_error is None:
            raise RuntimeError(f"{self._engine.label} has checksums, and did not call check_sums")
        if port and self._load:
            responses = [word for memory in self._memories for word in memory.responses]
            m.d.comb += port.load.response.eq(
                reduce_pipelined(m, responses, operator.or_, "response")[0]
            )
        if port and "uncorrected" in self._members:
            uncorrected = [memory.uncorrected for memory in self._memories]
            uncorrected += [] if self._sum_error is None else [self._sum_error]
            m.d.sync += [
                port.corrected.eq(Cat(memory.corrected for memory in self._memories).any()),
                port.uncorrected.eq(Cat(uncorrected).any()),
            ]
        return m


class _MemoryPortLogic(Elaboratable):
    def __init__(self, build: Callable[[], Module]) -> None:
        self._build = build

    def elaborate(self, platform: object) -> Module:
        return self._build()


class WeightSource:
    """One port's weights and masks, in on-chip memory. A read may be issued only while `ready`."""

    def __init__(self, memories: EngineMemories, tables: list[MemoryTable]) -> None:
        self._memories, self._tables = memories, tables
        self.latency = memories.latency
        self.ready: Value = Const(1)

    def read(self, address: Value, enable: Value, *, zero_when_idle: bool = False) -> WeightRow:
        rows = {
            table.field: self._memories.read_table(
                table, address, enable, zero_when_idle=zero_when_idle
            )
            for table in self._tables
        }
        return WeightRow(rows["weights"], rows.get(MASKS))


class ExternalWeightSource(WeightSource):
    """Weights that arrive from external memory. Each read takes the next row, cyclically."""

    def __init__(
        self, memories: EngineMemories, tables: list[MemoryTable], control: PrefetchControl
    ) -> None:
        super().__init__(memories, tables)
        self._control, self.ready = control, control.ready

    def read(self, address: Value, enable: Value, *, zero_when_idle: bool = False) -> WeightRow:
        control, rows, first_bit = self._control, {}, 0
        m, read = control.module, ReadPort(control.read_address, control.read, zero_when_idle)
        m.d.comb += control.read.eq(enable)
        for table, layout in zip(self._tables, list_prefetch_layouts(self._tables), strict=True):
            cells = control.row[first_bit : first_bit + layout.form.encoding.width]
            write = WritePort(control.write, control.write_address, cells)
            rows[table.field] = self._memories.add_memory(m, layout.name, layout.form, read, write)
            first_bit += len(cells)
        return WeightRow(rows["weights"], rows.get(MASKS))
