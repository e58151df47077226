"""The memory system of a core: the control registers, and their buses to the engines' memories."""

import operator
from collections.abc import Sequence

from amaranth import Cat, Module, Signal, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from hwgen.hardware.gateware.control import ControlRegisters
from hwgen.hardware.gateware.library import Library
from hwgen.hardware.gateware.memory.banks import BankFactory
from hwgen.hardware.gateware.memory.engine_memories import EngineMemories
from hwgen.hardware.gateware.memory.external import (
    ExternalReader,
    create_axi_read_signature,
    create_beat_signature,
)
from hwgen.hardware.gateware.memory.inferred import TEST_REQUEST
from hwgen.hardware.gateware.memory.load_bus import LOAD_BUS, LoadRequest, reduce_pipelined
from hwgen.hardware.gateware.slr_crossing import DieTransfer
from hwgen.hardware.planner.engine import Engine
from hwgen.hardware.planner.memory_layout import list_state_layouts
from hwgen.hardware.planner.memory_map import MemoryMap
from hwgen.hardware.planner.plan import Plan
from hwgen_common.formats.contents import Contents
from hwgen_common.formats.registers import ROW_BITS


class MemorySystem:
    """With `inline`, the initial contents of each bank are written in its module."""

    def __init__(
        self, library: Library, plan: Plan, structure_hash: str, contents: Contents, *, inline: bool
    ) -> None:
        self._library, self._plan, self._map = library, plan, MemoryMap(plan)
        self._factory = BankFactory(library, self._map, contents if inline else None)
        self._control = ControlRegisters(
            plan.design, int(structure_hash, 16), int(contents.hash, 16)
        )
        self._reader: ExternalReader | None = None

    def get_core_ports(self) -> dict[str, wiring.Member]:
        signature = create_axi_read_signature(self._plan.design.external_bus_bits)
        return {"m_axi": Out(signature)} if self._map.external_regions else {}

    def get_engine_ports(self, engine: Engine) -> dict[str, wiring.Member]:
        design = self._plan.design
        forms = [t.form for t in self._plan.tables if t.engine is engine and not t.is_external]
        forms += [layout.form for layout in list_state_layouts(engine)]
        members = {}
        if any(form.is_loadable for form in forms):
            members["load"] = In(LOAD_BUS)
        if forms and design.is_protected:
            members |= {"corrected": Out(1), "uncorrected": Out(1)}
            members |= {"checks_enabled": In(1)} if design.requires_load else {}
        if engine.index in self._map.external_regions:
            members["beats"] = In(create_beat_signature(design.external_bus_bits))
        return {"memory": Out(wiring.Signature(members))} if members else {}

    def create_engine_memories(
        self, m: Module, engine: Engine, module: wiring.Component
    ) -> EngineMemories:
        return EngineMemories(m, self._factory, engine, getattr(module, "memory", None))

    def add_control(self, m: Module, core: wiring.Component) -> ControlRegisters:
        """Add the registers and any AXI4 read master to `m`, connected to the ports of `core`."""
        control, regions = self._control, list(self._map.external_regions.values())
        m.submodules.control = self._library.add("control", control, "The AXI4-Lite registers")
        wiring.connect(m, wiring.flipped(core.s_axil), control.bus)
        if regions:
            design = self._plan.design
            self._reader = reader = ExternalReader(
                regions, design.external_bus_bits, has_self_test=design.has_self_test
            )
            header = "The AXI4 read master that prefetches weights"
            m.submodules.external_reader = self._library.add("external_reader", reader, header)
            wiring.connect(m, reader.axi, wiring.flipped(core.m_axi))
            m.d.comb += [
                reader.flush.eq(control.resetting | ~control.loaded),
                control.bus_error.eq(reader.error),
            ]
        return control

    def connect_engines(
        self, m: Module, modules: Sequence[wiring.Component], transfer: DieTransfer
    ) -> None:
        """`modules` are those of the plan's engines, in order."""
        control, responses, corrected, uncorrected = self._control, [], [], []
        streams = iter(self._reader.streams if self._reader else ())
        for engine, module in zip(self._plan.engines, modules, strict=True):
            if (port := getattr(module, "memory", None)) is None:
                continue
            members, link = port.signature.members, _EngineLink(m, self._plan, engine, transfer)
            if "load" in members:
                for name in LoadRequest._fields:
                    link.send(getattr(port.load, name), getattr(control.load, name))
                responses.append(link.receive(port.load.response))
            if "checks_enabled" in members:
                link.send(port.checks_enabled, control.loaded)
            if "uncorrected" in members:
                corrected.append(link.receive(port.corrected))
                uncorrected.append(link.receive(port.uncorrected) << engine.index % 32)
            if "beats" in members:
                stream = next(streams)
                for name in ("flush", "valid", "data"):
                    link.send(getattr(port.beats, name), getattr(stream, name))
                m.d.comb += stream.row_consumed.eq(link.receive(port.beats.row_consumed))
        self._connect_inferred_memories(m, responses, uncorrected)
        if self._reader and self._plan.design.has_self_test:
            test = self._reader.test
            m.d.comb += [
                test.bank.eq(control.load.bank),
                test.fetch.eq(control.load.fetch),
                test.tag.eq(control.load.tag),
            ]
            responses.append(test.response)
        if responses:
            m.d.comb += control.load.response.eq(
                reduce_pipelined(m, responses, operator.or_, "response")[0]
            )
        if uncorrected:
            m.d.comb += [
                control.corrected.eq(Cat(corrected).any()),
                control.uncorrected.eq(
                    reduce_pipelined(m, uncorrected, operator.or_, "uncorrected")[0]
                ),
            ]

    def _connect_inferred_memories(
        self, m: Module, responses: list[Value], uncorrected: list[Value]
    ) -> None:
        """Add the FIFOs to `responses`, and the on-chip pipeline as one more engine."""
        plan, request = self._plan, Signal(TEST_REQUEST, name="fifo_request")
        response, table_error = (
            Signal(ROW_BITS + 1, name="fifo_response"),
            Signal(name="table_error"),
        )
        self._library.open_modules[-1].connect_control(
            test_request=request.as_value(), test_response=response, table_error=table_error
        )
        if plan.design.has_self_test:
            load = self._control.load
            m.d.comb += [
                request.bank.eq(load.bank),
                request.row.eq(load.row),
                request.value.eq(load.data[0]),
                request.store.eq(load.store),
                request.read.eq(load.tag),
                request.active.eq(load.fetch & (load.bank[len(request.bank) :] == 1)),
            ]
            responses.append(response.rotate_right(1))
        if plan.design.is_protected and plan.ingress.on_chip:
            uncorrected.append(table_error << len(plan.engines) % 32)


class _EngineLink:
    """Wires between the control registers and one engine, registered at each die boundary."""

    def __init__(self, m: Module, plan: Plan, engine: Engine, transfer: DieTransfer) -> None:
        self._m, self._label, self._transfer = m, engine.label, transfer
        self._slrs = plan.shell_slr, plan.get_slr(engine.index)

    def receive(self, value: Value) -> Value:
        """The engine's `value` on the die of the control registers."""
        return self._transfer(self._create_name(value), value, *reversed(self._slrs))

    def send(self, target: Value, value: Value) -> None:
        """Drive the engine's `target` with `value`."""
        self._m.d.comb += target.eq(self._transfer(self._create_name(target), value, *self._slrs))

    def _create_name(self, port: Value) -> str:
        return f"{self._label}_{port.name.replace('__', '_')}"
