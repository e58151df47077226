"""The SECDED logic as separate modules. The memory banks inline the same functions."""

from amaranth import Cat, Module
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from hwgen.hardware.gateware.library import Library
from hwgen.hardware.gateware.memory import ecc
from hwgen.templates import render_template
from hwgen_common.formats.row_encoding import count_check_bits


class _SecdedStage(wiring.Component):
    """One of the `encoder`, `checker` and `corrector`."""

    def __init__(self, stage: str, data_bits: int) -> None:
        self._stage, self._check_bits = stage, count_check_bits(data_bits)
        word_bits = data_bits + self._check_bits
        flags = {"corrected": Out(1), "uncorrectable": Out(1)}
        ports = {
            "encoder": {"data": In(data_bits), "codeword": Out(word_bits)},
            "checker": {"word": In(word_bits), "syndrome": Out(self._check_bits)},
            "corrector": {"word": In(word_bits), "syndrome": In(self._check_bits)}
            | {"repaired": Out(word_bits), **flags},
        }
        super().__init__(ports[stage])

    def elaborate(self, platform: None) -> Module:
        m = Module()
        if self._stage == "encoder":
            m.d.comb += self.codeword.eq(ecc.encode_codeword(self.data, self._check_bits))
        elif self._stage == "checker":
            m.d.comb += self.syndrome.eq(ecc.compute_syndrome(self.word, self._check_bits))
        else:
            flags = Cat(ecc.classify_syndrome(self.syndrome))
            m.d.comb += self.repaired.eq(ecc.correct_codeword(self.word, self.syndrome))
            m.d.comb += Cat(self.corrected, self.uncorrectable).eq(flags)
        return m


def generate_secded_proof(top: str, data_bits: int) -> dict[str, str]:
    """Return the Verilog of each module, with the assertions in `top`."""
    library = Library(top)
    for stage in ("encoder", "checker", "corrector"):
        library.define(stage, _SecdedStage(stage, data_bits))
    widths = {"data_bits": data_bits, "check_bits": count_check_bits(data_bits)}
    return library.verilog() | {top: render_template("formal/secded.sv", top=top, **widths)}
