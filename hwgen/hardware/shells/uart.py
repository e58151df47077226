"""The shell between a serial port and the core. `hwgen_host.transports.shells` has the protocol."""

from amaranth import Cat, Module, Mux, ResetInserter, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.crc.catalog import CRC32_ISO_HDLC
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from hwgen.hardware.boards.board import Ecp5Board
from hwgen.hardware.gateware.streams import Fifo, is_transfer
from hwgen.hardware.shells.link import REGISTER_ACCESS, CoreLink
from hwgen.hardware.shells.serial import UartReceiver, UartTransmitter
from hwgen_common.formats.manifest import Manifest
from hwgen_host.transports.shells import CREDIT_WORDS, SERIAL_BUFFER_WORDS, UartReply, UartRequest

FRAME = data.StructLayout({"kind": 8, "word": 32})


class PacketParser(wiring.Component):
    """Executes the host's packets, and outputs a frame on `reply` for each.

    It never waits for the core's streams, so a reset always arrives. Samples are forwarded
    before their CRC; the host discards the results if the reply is CRC_ERROR.
    """

    def __init__(self) -> None:
        super().__init__(
            {
                "i": In(stream.Signature(8)),
                "samples": Out(stream.Signature(32, always_ready=True)),
                "access": Out(stream.Signature(REGISTER_ACCESS)),
                "read_value": In(32),
                "reply": Out(stream.Signature(FRAME)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.checksum = crc = CRC32_ISO_HDLC(data_width=8).create()
        byte, access, reply = self.i.payload, self.access.payload, self.reply.payload
        is_samples = Signal()
        crc_matches = Signal()
        remaining_words = Signal(8)
        byte_index = Signal(2)
        m.d.comb += [
            crc.data.eq(byte),
            crc.valid.eq(is_transfer(self.i)),
            self.samples.payload.eq(access.value),
        ]
        m.d.sync += [self.samples.valid.eq(0), crc_matches.eq(crc.match_detected)]
        with m.If(self.reply.ready):
            m.d.sync += self.reply.valid.eq(0)

        def send_reply(kind: Value | int, word: Value) -> None:
            m.d.sync += [self.reply.valid.eq(1), reply.kind.eq(kind), reply.word.eq(word)]
            m.next = "request"

        with m.FSM(name="parser"):
            with m.State("request"):
                m.d.comb += [self.i.ready.eq(1), crc.start.eq(1)]
                m.d.sync += [
                    is_samples.eq(byte == UartRequest.SAMPLES.value),
                    access.write.eq(byte != UartRequest.READ.value),
                ]
                with m.If(self.i.valid & byte.matches(*(request.value for request in UartRequest))):
                    m.next = "argument"
            with m.State("argument"):
                m.d.comb += self.i.ready.eq(1)
                m.d.sync += [
                    access.offset.eq(byte << 2),
                    remaining_words.eq(Mux(is_samples, byte, access.write)),
                ]
                with m.If(self.i.valid):
                    m.next = "next_word"
            with m.State("next_word"):
                m.d.sync += remaining_words.eq(remaining_words - 1)
                with m.If(remaining_words.any()):
                    m.next = "word"
                with m.Else():
                    m.next = "crc"
            with m.State("word"):
                m.d.comb += self.i.ready.eq(1)
                with m.If(self.i.valid):
                    m.d.sync += [
                        byte_index.eq(byte_index + 1),
                        access.value.eq(Cat(access.value[8:], byte)),
                    ]
                    with m.If(byte_index.all()):
                        m.d.sync += self.samples.valid.eq(is_samples)
                        m.next = "next_word"
            with m.State("crc"):
                m.d.comb += self.i.ready.eq(1)
                with m.If(self.i.valid):
                    m.d.sync += byte_index.eq(byte_index + 1)
                    with m.If(byte_index.all()):
                        m.next = "compare"
            with m.State("compare"), m.If(~self.reply.valid):
                m.next = "dispatch"
            with m.State("dispatch"):
                with m.If(crc_matches & ~is_samples):
                    m.next = "access"
                with m.Else():
                    send_reply(
                        Mux(crc_matches, UartReply.DONE.value, UartReply.CRC_ERROR.value),
                        access.value,
                    )
            with m.State("access"):
                m.d.comb += self.access.valid.eq(1)
                with m.If(self.access.ready):
                    send_reply(
                        UartReply.DONE.value, Mux(access.write, access.value, self.read_value)
                    )
        return m


class FrameEncoder(wiring.Component):
    """Sends replies first, then credits, then results, and a CHECKSUM when none is pending."""

    def __init__(self) -> None:
        super().__init__(
            {
                "reply": In(stream.Signature(FRAME)),
                "credit": In(stream.Signature(32)),
                "results": In(stream.Signature(32)),
                "o": Out(stream.Signature(8)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.checksum = crc = CRC32_ISO_HDLC(data_width=8).create()
        frame = Signal(FRAME)
        pending_bytes = Signal(FRAME.size // 8)  # one bit per byte
        checksum_pending = Signal()
        m.d.comb += [
            self.o.valid.eq(pending_bytes[0]),
            self.o.payload.eq(frame.kind),
            crc.data.eq(frame.kind),
            crc.valid.eq(is_transfer(self.o) & checksum_pending),
            crc.start.eq(~checksum_pending),
        ]

        def send_frame(
            kind: Value | int, word: Value, source: stream.Interface | None = None
        ) -> None:
            m.d.sync += [frame.kind.eq(kind), frame.word.eq(word), pending_bytes.eq(-1)]
            m.d.sync += checksum_pending.eq(source is not None)
            if source is not None:
                m.d.comb += source.ready.eq(1)

        with m.If(self.o.valid):
            with m.If(self.o.ready):
                m.d.sync += [frame.eq(frame.word), pending_bytes.eq(pending_bytes >> 1)]
        with m.Elif(self.reply.valid):
            send_frame(self.reply.payload.kind, self.reply.payload.word, self.reply)
        with m.Elif(self.credit.valid):
            send_frame(UartReply.CREDIT.value, self.credit.payload, self.credit)
        with m.Elif(self.results.valid):
            send_frame(UartReply.RESULT.value, self.results.payload, self.results)
        with m.Elif(checksum_pending):
            send_frame(UartReply.CHECKSUM.value, crc.crc)
        return m


class UartShell(wiring.Component):
    def __init__(self, manifest: Manifest, board: Ecp5Board) -> None:
        super().__init__({"rx": In(1, init=1), "tx": Out(1, init=1)})
        self._manifest, self._cycles_per_bit = manifest, board.cycles_per_bit

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.link = link = CoreLink(self._manifest, 32, {}, has_core_clock=False)
        m.submodules.receiver = receiver = UartReceiver(self._cycles_per_bit)
        m.submodules.parser = parser = PacketParser()
        m.submodules.encoder = encoder = FrameEncoder()
        m.submodules.transmitter = transmitter = UartTransmitter(self._cycles_per_bit)
        m.submodules.buffer = buffer = ResetInserter(link.flushing)(Fifo(32, SERIAL_BUFFER_WORDS))
        m.d.comb += [
            receiver.rx.eq(self.rx),
            self.tx.eq(transmitter.tx),
            parser.read_value.eq(link.read_value),
            buffer.i.payload.eq(parser.samples.payload),
            buffer.i.valid.eq(parser.samples.valid),
        ]
        wiring.connect(m, receiver.o, parser.i)
        wiring.connect(m, parser.access, link.access)
        wiring.connect(m, parser.reply, encoder.reply)
        wiring.connect(m, buffer.o, link.samples)
        wiring.connect(m, link.results, encoder.results)
        wiring.connect(m, encoder.o, transmitter.i)

        read_count, word_read = encoder.credit.payload, Signal()
        m.d.sync += word_read.eq(is_transfer(link.samples))
        with m.If(encoder.credit.ready):
            m.d.sync += encoder.credit.valid.eq(0)
        with m.If(word_read):
            m.d.sync += read_count.eq(read_count + 1)
            with m.If(read_count[: exact_log2(CREDIT_WORDS)].all()):
                m.d.sync += encoder.credit.valid.eq(1)
        with m.If(link.flushing):
            m.d.sync += [read_count.eq(0), encoder.credit.valid.eq(0)]
        return m
