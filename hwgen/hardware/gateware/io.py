"""The logic between the core's AXI4-Stream ports and the streams of its engines."""

from amaranth import Cat, Module, Shape, Value
from amaranth.lib import stream, wiring

from hwgen.hardware.gateware.library import Library
from hwgen.hardware.gateware.on_chip.decoder import ScoreDecoder
from hwgen.hardware.gateware.on_chip.encoder import PixelEncoder
from hwgen.hardware.gateware.pipeline import (
    Values,
    cast,
    get_value_shape,
    register_signal,
    split_word,
)
from hwgen.hardware.gateware.sequences import SequenceGate
from hwgen.hardware.gateware.streams import (
    RecordResizer,
    StreamBlock,
    WidthConverter,
    connect_chain,
)
from hwgen.hardware.planner.geometry import ceil_div
from hwgen.hardware.planner.plan import Plan
from hwgen.hardware.planner.ports import count_result_words


class CorePorts:
    """Unpacks sample records and packs result records in `m`.

    The encoder and the decoder of an on-chip pipeline become modules of `library`, which
    `reset` resets one cycle later, as it does the engines.
    """

    def __init__(self, m: Module, library: Library, plan: Plan, reset: Value) -> None:
        self._m, self._library, self._plan, self._reset = m, library, plan, reset
        on_chip = plan.ingress.on_chip
        self._encoder = on_chip.encoder if on_chip else None
        self._decoder = on_chip.decoder if on_chip else None
        self.sequence_gate = SequenceGate(plan) if plan.wire.sequence else None

    def connect_input(self, s_axis: wiring.PureInterface, stopped: Value) -> stream.Interface:
        """The network's input stream. `s_axis` is not ready while `stopped`."""
        m, ingress, wire = self._m, self._plan.ingress, self._plan.wire
        layout, bus_bits = wire.input, wire.bus_bits
        words = stream.Signature(bus_bits).create(path=("input_word",))
        m.d.comb += [
            words.payload.eq(s_axis.tdata),
            words.valid.eq(s_axis.tvalid),
            s_axis.tready.eq(words.ready & ~stopped),
        ]
        if self.sequence_gate:
            words = connect_chain(m, words, sequence_gate=self.sequence_gate)
        used_words = ceil_div(layout.values * layout.value_bits, bus_bits)
        blocks: dict[str, StreamBlock] = {"in_register": WidthConverter(bus_bits, bus_bits)}
        if (word_count := wire.frame_bytes * 8 // bus_bits) > used_words:
            blocks["in_trim"] = RecordResizer(bus_bits, word_count, used_words)
        lanes = self._encoder.lanes if self._encoder else ingress.width
        if (beat_bits := lanes * layout.value_bits) != bus_bits:
            narrow_beats = layout.values // lanes if beat_bits < bus_bits else used_words
            blocks["in_convert"] = WidthConverter(bus_bits, beat_bits, narrow_beats)
        beats = connect_chain(m, words, **blocks)
        if self._encoder:
            encoder = PixelEncoder(self._encoder)
            if self.sequence_gate:
                self.sequence_gate.connect_engines(m, [encoder])
            return self._add_module("encoder", encoder, beats)
        values = split_word(beats.payload, get_value_shape(ingress.tensor_type), layout.value_bits)
        return _replace_payload(m, "input_beat", beats, values)

    def connect_output(self, outputs: stream.Interface, m_axis: wiring.PureInterface) -> None:
        """Drive `m_axis` from the network's `outputs`."""
        m, wire = self._m, self._plan.wire
        if self._decoder:
            beats = self._add_module("decoder", ScoreDecoder(self._decoder), outputs)
        else:
            slot_shape = Shape(wire.output.value_bits, wire.output.signed)
            slots = [cast(value, slot_shape) for value in outputs.payload]
            beats = _replace_payload(m, "output_beat", outputs, slots)
        beat_bits, bus_bits = len(beats.payload), wire.bus_bits
        record_bits = wire.steps * wire.output.values * wire.output.value_bits
        converter = WidthConverter(beat_bits, bus_bits, record_bits // min(beat_bits, bus_bits))
        padder = RecordResizer(bus_bits, ceil_div(record_bits, bus_bits), count_result_words(wire))
        words = connect_chain(m, beats, out_convert=converter, out_pad=padder)
        words = _replace_payload(m, "output_word", words, [words.payload, padder.last])
        words = connect_chain(m, words, out_register=WidthConverter(bus_bits + 1, bus_bits + 1))
        m.d.comb += [
            Cat(m_axis.tdata, m_axis.tlast).eq(words.payload),
            m_axis.tvalid.eq(words.valid),
            words.ready.eq(m_axis.tready),
        ]
        if self.sequence_gate:
            is_sent = m_axis.tvalid & m_axis.tready & m_axis.tlast
            m.d.sync += self.sequence_gate.result_sent.eq(is_sent)

    def _add_module(
        self, name: str, block: wiring.Component, source: stream.Interface
    ) -> stream.Interface:
        reset = register_signal(self._m, self._reset, f"{name}_reset")
        self._m.submodules[name] = self._library.add(name, block, rst=reset)
        wiring.connect(self._m, source, block.i)
        return block.o


def _replace_payload(
    m: Module, name: str, source: stream.Interface, values: Values
) -> stream.Interface:
    """A stream with the handshake of `source`, which carries `values`."""
    result = stream.Signature(len(Cat(values))).create(path=(name,))
    m.d.comb += [
        result.payload.eq(Cat(values)),
        result.valid.eq(source.valid),
        source.ready.eq(result.ready),
    ]
    return result
