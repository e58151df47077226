"""The March X self-test of one bank: ⇑(w0); ⇑(r0, w1); ⇓(r1, w0); ⇑(r0).

It finds stuck-at, transition, address decoder and inversion coupling faults between rows.
"""

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, fifo, wiring
from amaranth.lib.wiring import In, Out

from hwgen.hardware.gateware.memory.load_bus import MAX_BUS_LATENCY, ROW_ADDRESS_BITS
from hwgen.hardware.gateware.pipeline import delay_signal, register_signal
from hwgen_common.formats.registers import ROW_BITS

LOG_ENTRY = data.StructLayout({"data": ROW_BITS, "row": ROW_ADDRESS_BITS, "expected_ones": 1})
_LOG_DEPTH = 64
_CLEAR, _READ_ZEROS, _READ_ONES, _FINAL_READ = range(4)


class MarchTest(wiring.Component):
    """Makes one access per cycle to rows 0 to `last_row`, and logs each read that fails.

    `ones` has a one for each column of the bank. `read` tags a request, and `response` returns the
    tag with the row, after any latency. The test pauses while the log is too full for the reads in
    flight, and `busy` falls once the last read is logged. With `read_only`, it only reads each row
    once, in ascending order, and expects `ones`.
    """

    def __init__(self) -> None:
        super().__init__(
            {
                "start": In(1),
                "read_only": In(1),
                "last_row": In(ROW_ADDRESS_BITS),
                "ones": In(ROW_BITS),
                "busy": Out(1),
                "row": Out(ROW_ADDRESS_BITS),
                "write": Out(1),
                "write_zeros": Out(1),
                "read": Out(1),
                "response": In(ROW_BITS + 1),
                "log_valid": Out(1),
                "log_entry": Out(LOG_ENTRY),
                "log_next": In(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.log = log = fifo.SyncFIFO(width=LOG_ENTRY.size, depth=_LOG_DEPTH)
        running = Signal()
        has_read = Signal()
        has_room = Signal()

        issue = running & has_room
        row_done = Signal()
        element, row, is_done = self._add_sequencer(m, "request", _CLEAR, row_done)
        is_write = (element == _CLEAR) | has_read
        m.d.comb += [
            row_done.eq(issue & (is_write | (element == _FINAL_READ))),
            self.row.eq(row),
            self.write.eq(issue & is_write),
            self.write_zeros.eq(self.busy & (element != _READ_ZEROS)),
            self.read.eq(issue & ~is_write),
        ]
        with m.If(issue):
            m.d.sync += has_read.eq(~row_done)
        # The bus is given time to settle before the first access.
        wait_counter = Signal(range(MAX_BUS_LATENCY + 4))
        is_starting = Signal()
        wait_ends = wait_counter == MAX_BUS_LATENCY + 3
        m.d.sync += [
            is_starting.eq(self.start | is_starting & ~wait_ends),
            running.eq(is_starting & wait_ends | running & ~is_done),
            wait_counter.eq(Mux(is_starting & ~wait_ends, wait_counter + 1, 0)),
        ]

        response_data, response_valid = self.response[:-1], self.response[-1] & self.busy
        read_element, read_row, is_last_response = self._add_sequencer(
            m, "response", _READ_ZEROS, response_valid
        )
        expected_ones = (read_element == _READ_ONES) | self.read_only
        is_wrong = response_data != Mux(expected_ones, self.ones, 0)
        m.d.comb += [
            log.w_data.eq(register_signal(m, Cat(response_data, read_row, expected_ones), "entry")),
            log.w_en.eq(delay_signal(m, response_valid & is_wrong, 1, "read_failed")),
            log.r_en.eq(self.log_next),
            self.log_valid.eq(log.r_rdy),
            self.log_entry.eq(log.r_data),
        ]
        # Each read reserves an entry of the log, until it has passed or the host has dropped it.
        reserved = Signal(range(_LOG_DEPTH + 1))
        has_passed = delay_signal(m, response_valid, 1, "read_returned") & ~log.w_en
        m.d.sync += [
            reserved.eq(reserved + self.read - has_passed - (log.r_en & log.r_rdy)),
            has_room.eq(reserved < _LOG_DEPTH - 2),
            self.busy.eq(self.start | self.busy & ~delay_signal(m, is_last_response, 1, "ended")),
        ]
        return m

    def _add_sequencer(
        self, m: Module, name: str, first_element: int, advance: Value
    ) -> tuple[Signal, Signal, Value]:
        """The March element and the row, and a pulse as the last row of the last element ends."""
        element = Signal(2, name=f"{name}_element")
        row = Signal.like(self.row, name=f"{name}_row")
        is_descending = element == _READ_ONES
        is_element_end = row == Mux(is_descending, 0, self.last_row)
        with m.If(self.start):
            m.d.sync += [element.eq(Mux(self.read_only, _FINAL_READ, first_element)), row.eq(0)]
        with m.Elif(advance & is_element_end):
            m.d.sync += [element.eq(element + 1), row.eq(Mux(element == _READ_ZEROS, row, 0))]
        with m.Elif(advance):
            m.d.sync += row.eq(Mux(is_descending, row - 1, row + 1))
        return element, row, advance & is_element_end & (element == _FINAL_READ)
