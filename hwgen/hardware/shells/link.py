"""The core as every shell sees it: in the link's clock domain and at the link's width."""

from amaranth import (
    Cat,
    ClockDomain,
    ClockSignal,
    Const,
    DomainRenamer,
    Instance,
    Module,
    ResetSignal,
    Signal,
    Value,
)
from amaranth.lib import data, stream, wiring
from amaranth.lib.cdc import FFSynchronizer
from amaranth.lib.fifo import AsyncFIFO
from amaranth.lib.wiring import In, Out

from hwgen.hardware.gateware.control import AXI_LITE
from hwgen.hardware.gateware.streams import WidthConverter, connect_chain
from hwgen.hardware.shells import axi
from hwgen.hardware.shells.axi import SkidBuffer
from hwgen_common.formats.manifest import Manifest
from hwgen_common.formats.registers import ADDRESS_BITS, Control, Register
from hwgen_host.transports.shells import ShellRegister

# The upper half of the offsets belongs to the shell.
REGISTER_ACCESS = data.StructLayout({"write": 1, "offset": ADDRESS_BITS + 1, "value": 32})
# Between the start of a flush and the core's soft reset, so that no stale beat follows the reset.
FLUSH_DELAY_CYCLES = 3
CORE_ADDRESS_BITS = 32

ShellRegisters = dict[ShellRegister, Value | int]


def get_external_bits(manifest: Manifest) -> int | None:
    """Return the data width of the core's AXI4 read master, or None if it has none."""
    external = manifest.memory.external
    return external.bus_bits if external else None


def get_read_channels(address_bits: int, data_bits: int) -> dict[str, dict[str, int]]:
    return {"ar": {"addr": address_bits, "len": 8}, "r": {"data": data_bits, "resp": 2, "last": 1}}


class CoreLink(wiring.Component):
    """With `has_core_clock`, the core runs on `core_clk`, which must be no faster than `sync`.

    `access` is a register access. It is held until `ready` pulses, when `read_value` is valid.
    `shell_registers` maps offsets to values. A `Signal` among them is writable, and a flush
    clears it unless it is `reset_less`. A write of `Control.RESET` holds `flushing` high until
    it completes, and empties both streams. `weights` is the core's AXI4 read master, if it has
    one; a flush does not affect it, since the core drains its own reads.
    """

    def __init__(
        self,
        manifest: Manifest,
        link_bits: int,
        shell_registers: ShellRegisters,
        *,
        has_core_clock: bool,
    ) -> None:
        members = {
            "core_clk": In(1),
            "samples": In(stream.Signature(link_bits)),
            "results": Out(stream.Signature(link_bits)),
            "access": In(stream.Signature(REGISTER_ACCESS)),
            "read_value": Out(32),
            "flushing": Out(1, init=1),
        }
        if external_bits := get_external_bits(manifest):
            channels = get_read_channels(CORE_ADDRESS_BITS, external_bits)
            members["weights"] = Out(axi.create_signature(**channels))
        super().__init__(members)
        self._top, self._bus_bits = manifest.top, manifest.wire.bus_bits
        self._shell_registers, self._has_core_clock = shell_registers, has_core_clock

    def elaborate(self, platform: object) -> Module:
        m = Module()
        # The two `data` domains share their side's clock, and a flush also resets them.
        m.domains.core = core = ClockDomain(local=True)
        m.domains.core_data = core_data = ClockDomain(local=True)
        m.domains.link_data = link_data = ClockDomain(local=True)
        core_clock = self.core_clk if self._has_core_clock else ClockSignal()
        m.d.comb += [
            core.clk.eq(core_clock),
            core_data.clk.eq(core_clock),
            link_data.clk.eq(ClockSignal()),
            link_data.rst.eq(self.flushing),
        ]
        m.submodules.reset_cdc = FFSynchronizer(ResetSignal(), core.rst, o_domain="core", init=1)
        m.submodules.core = Instance(
            self._top,
            i_clk=core.clk,
            i_rst=core.rst,
            **self._connect_streams(m),
            **self._connect_registers(m, core_data),
            **(self._connect_weights(m) if "weights" in self.signature.members else {}),
        )
        return m

    def _connect_streams(self, m: Module) -> dict[str, Value]:
        link_bits, bits = len(self.samples.payload), self._bus_bits
        in_link, in_core = DomainRenamer("link_data"), DomainRenamer("core_data")
        samples = connect_chain(
            m, wiring.flipped(self.samples), sample_width=in_link(WidthConverter(link_bits, bits))
        )
        samples = self._cross_clocks(m, "sample_crossing", samples, "link_data", "core_data")
        samples = connect_chain(m, samples, sample_slice=in_core(SkidBuffer(bits)))
        core_output = stream.Signature(bits).create(path=("m_axis",))
        results = connect_chain(m, core_output, result_slice=in_core(SkidBuffer(bits)))
        results = self._cross_clocks(m, "result_crossing", results, "core_data", "link_data")
        results = connect_chain(m, results, result_width=in_link(WidthConverter(bits, link_bits)))
        wiring.connect(m, results, wiring.flipped(self.results))
        return {
            "i_s_axis_tdata": samples.payload,
            "i_s_axis_tvalid": samples.valid,
            "o_s_axis_tready": samples.ready,
            "o_m_axis_tdata": core_output.payload,
            "o_m_axis_tvalid": core_output.valid,
            "i_m_axis_tready": core_output.ready,
            "o_m_axis_tlast": Signal(name="unused_tlast"),
        }

    def _cross_clocks(
        self, m: Module, name: str, source: stream.Interface, write_domain: str, read_domain: str
    ) -> stream.Interface:
        if not self._has_core_clock:
            return source
        m.submodules[name] = fifo = AsyncFIFO(
            width=self._bus_bits,
            depth=axi.CROSSING_DEPTH,
            w_domain=write_domain,
            r_domain=read_domain,
        )
        wiring.connect(m, source, fifo.w_stream)
        return fifo.r_stream

    def _connect_weights(self, m: Module) -> dict[str, Value]:
        signature = self.weights.signature
        master = bus = signature.create(path=("m_axi",))
        if self._has_core_clock:
            bus = connect_chain(
                m, bus, weight_crossing=axi.AxiClockCrossing(signature, "core", "sync")
            )
        bus = connect_chain(m, bus, weight_slice=axi.AxiRegisterSlice(signature))
        wiring.connect(m, bus, wiring.flipped(self.weights))
        # The core uses one ID and full-width INCR bursts, which the wrappers tie off.
        constant_widths = {"arid": 1, "arsize": 3, "arburst": 2}
        return {
            "i_m_axi_rid": Const(0, 1),
            **{
                f"o_m_axi_{n}": Signal(bits, name=f"unused_{n}")
                for n, bits in constant_widths.items()
            },
            **{
                f"{'o' if member.flow == Out else 'i'}_m_axi_{name}": getattr(master, name)
                for name, member in signature.members.items()
            },
        }

    def _connect_registers(self, m: Module, core_data: ClockDomain) -> dict[str, Value]:
        """One access at a time crosses clocks, as a toggle in each direction beside stable data."""
        request_toggle = Signal()
        request_toggle_core = Signal()
        response_toggle = Signal()
        response_toggle_link = Signal()
        m.submodules.request_cdc = FFSynchronizer(
            request_toggle, request_toggle_core, o_domain="core"
        )
        m.submodules.response_cdc = FFSynchronizer(response_toggle, response_toggle_link)
        response_data = Signal(32)
        is_reset = Signal()
        self._issue_requests(m, request_toggle, response_toggle_link, response_data, is_reset)

        is_pending = request_toggle_core != response_toggle
        pending_history = Signal(FLUSH_DELAY_CYCLES + 1)
        core_flushing = Signal(init=1)
        request = Signal(REGISTER_ACCESS, reset_less=True)
        bus = AXI_LITE.create(path=("s_axil",))
        m.d.comb += [
            core_data.rst.eq(core_flushing),
            bus.awaddr.eq(request.offset),
            bus.araddr.eq(request.offset),
            bus.wdata.eq(request.value),
            *(signal.eq(-1) for signal in (bus.wstrb, bus.bready, bus.rready)),
        ]
        m.d.core += pending_history.eq(Cat(is_pending, pending_history))
        with m.If(~is_pending):
            m.d.core += [core_flushing.eq(0), pending_history.eq(0)]
        with m.Elif(~pending_history[0]):
            m.d.core += [core_flushing.eq(is_reset), request.eq(self.access.payload)]
        start = pending_history[-2] & ~pending_history[-1]
        for valid, ready, is_selected in (
            (bus.awvalid, bus.awready, request.write),
            (bus.wvalid, bus.wready, request.write),
            (bus.arvalid, bus.arready, ~request.write),
        ):
            m.d.core += valid.eq(valid & ~ready | is_selected & start)
        with m.If(bus.bvalid | bus.rvalid):
            m.d.core += [response_data.eq(bus.rdata), response_toggle.eq(request_toggle_core)]
        return {
            f"{'i' if member.flow == Out else 'o'}_s_axil_{name}": getattr(bus, name)
            for name, member in AXI_LITE.members.items()
        }

    def _issue_requests(
        self,
        m: Module,
        request_toggle: Signal,
        response_toggle: Signal,
        response_data: Signal,
        is_reset: Signal,
    ) -> None:
        access = self.access.payload
        writes_control = access.write & (access.offset == Register.CONTROL)
        m.d.sync += [
            is_reset.eq(writes_control & (access.value & Control.RESET).any()),
            self.flushing.eq(0),
        ]
        with m.FSM(name="link_side"):
            with m.State("idle"), m.If(self.access.valid):
                m.next = "decode"
            with m.State("decode"):
                with m.If(access.offset[ADDRESS_BITS]):
                    self._access_shell_register(m)
                    m.next = "done"
                with m.Else():
                    m.d.sync += request_toggle.eq(~request_toggle)
                    m.next = "wait"
            with m.State("wait"):
                m.d.sync += self.flushing.eq(is_reset)
                with m.If(response_toggle == request_toggle):
                    m.d.sync += self.read_value.eq(response_data)
                    m.next = "done"
            with m.State("done"):
                m.d.comb += self.access.ready.eq(1)
                m.next = "idle"

    def _access_shell_register(self, m: Module) -> None:
        access = self.access.payload
        m.d.sync += self.read_value.eq(0)
        for offset, register in self._shell_registers.items():
            with m.If(access.offset == int(offset)):
                m.d.sync += self.read_value.eq(register)
                if isinstance(register, Signal):
                    with m.If(access.write):
                        m.d.link_data += register.eq(access.value)
