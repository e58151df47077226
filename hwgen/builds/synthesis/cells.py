"""The resources and combinational paths of Yosys's cells for UltraScale+, 7-series and ECP5."""

import re
from collections.abc import Mapping

# The LUT count of each distributed RAM is from AMD's UG574; a DPR16X4 fills three ECP5 slices.
_LUT_COUNTS = {
    **dict.fromkeys(["INV", "LUT1", "LUT2", "LUT3", "LUT4", "LUT5", "LUT6", "LUT6_2"], 1),
    **dict.fromkeys(["SRL16E", "SRLC32E", "RAM32X1S", "RAM64X1S"], 1),
    **dict.fromkeys(["RAM32X1D", "RAM64X1D", "RAM128X1S", "CCU2C"], 2),
    **dict.fromkeys(["RAM32M", "RAM64M", "RAM128X1D", "RAM256X1S"], 4),
    **dict.fromkeys(["RAM32M16", "RAM64M8", "RAM256X1D", "RAM512X1S"], 8),
    **dict.fromkeys(["RAM32X16DR8", "RAM64X8SW"], 8),
    "TRELLIS_DPR16X4": 6,
}

CELL_RESOURCES: dict[str, dict[str, int]] = {
    **{cell: {"luts": count} for cell, count in _LUT_COUNTS.items()},
    **{cell: {"ffs": 1} for cell in ("FDRE", "FDSE", "FDCE", "FDPE", "TRELLIS_FF")},
    **{cell: {"bram18": 1} for cell in ("RAMB18E1", "RAMB18E2", "DP16KD", "PDPW16KD")},
    **{cell: {"bram18": 2} for cell in ("RAMB36E1", "RAMB36E2")},
    **{cell: {"dsps": 1} for cell in ("DSP48E1", "DSP48E2", "MULT18X18D")},
    **{cell: {} for cell in ("CARRY4", "CARRY8", "MUXF7", "MUXF8", "MUXF9", "PFUMX", "L6MUX21")},
    "URAM288": {"urams": 1},
    "$scopeinfo": {},
}

_READ_ADDRESS = re.compile(r"ADDR[A-H]|A\d?|DPRA\d?|RAD")
# The registers, other than PREG, between a DSP48 input and its outputs. Each defaults to 1.
_DSP_REGISTERS = {
    **{port: (f"{port[0]}REG", "MREG") for port in ("A", "ACIN", "B", "BCIN", "D")},
    **{port: (f"{port}REG",) for port in ("C", "OPMODE", "ALUMODE", "INMODE", "CARRYIN")},
    **dict.fromkeys(("PCIN", "CARRYCASCIN", "MULTSIGNIN"), ()),
}


def list_lut_inputs(truth_table: str, input_count: int) -> list[str]:
    """Return the ports that a LUT's output depends on. `truth_table` has its highest row first."""
    rows = truth_table.zfill(1 << input_count)[::-1][: 1 << input_count]
    return [
        f"I{index}"
        for index in range(input_count)
        if any(value != rows[row ^ 1 << index] for row, value in enumerate(rows))
    ]


def count_levels_through(cell_type: str, port: str, parameters: Mapping[str, str]) -> int | None:
    """Return the LUT levels from the input `port` to the outputs, or None if it is registered.

    Carry chains, wide multiplexers and unregistered DSPs continue a path without adding a level.
    """
    resources = CELL_RESOURCES[cell_type]
    if cell_type.startswith("DSP48"):
        registers = ("PREG", *_DSP_REGISTERS.get(port, ()))
        is_registered = any("1" in parameters.get(name, "1") for name in registers)
        return None if is_registered or port not in _DSP_REGISTERS else 0
    if not resources or "dsps" in resources:
        return 0
    if "luts" not in resources:
        return None
    if cell_type.startswith(("RAM", "SRL", "TRELLIS")):
        return 1 if _READ_ADDRESS.fullmatch(port) else None
    return 0 if port == "CIN" else 1
