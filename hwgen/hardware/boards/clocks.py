"""PLL and MMCM divider settings that produce the core's clock exactly."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product


@dataclass(frozen=True)
class Dividers:
    """The VCO runs at input × `multiply` / `divide`, and the clock at the VCO / `output`."""

    divide: int
    multiply: int
    output: int


def find_mmcm_dividers(input_mhz: float, clock_mhz: float) -> Dividers:
    """Search the ranges that 7-series and UltraScale+ MMCMs share in every speed grade."""
    candidates = (
        Dividers(divide, multiply, output)
        for divide, multiply in product(range(1, int(input_mhz // 10) + 1), range(2, 65))
        if 800 <= input_mhz * multiply / divide <= 1200
        for output in range(1, 129)
    )
    return _select_exact_dividers(candidates, input_mhz, clock_mhz)


def find_ecp5_pll_dividers(input_mhz: float, clock_mhz: float) -> Dividers:
    """The EHXPLLL's feedback is its output, so `multiply` is a multiple of `output`."""
    candidates = (
        Dividers(divide, feedback * output, output)
        for divide, feedback in product(range(1, int(input_mhz / 3.125) + 1), range(1, 81))
        # 600 MHz is the middle of the VCO's range of 400 to 800 MHz.
        if 1 <= (output := round(600 * divide / (input_mhz * feedback))) <= 128
        if input_mhz * feedback / divide <= 400
    )
    return _select_exact_dividers(candidates, input_mhz, clock_mhz)


def _select_exact_dividers(
    candidates: Iterable[Dividers], input_mhz: float, clock_mhz: float
) -> Dividers:
    def compute_mhz(dividers: Dividers) -> float:
        return round(input_mhz * dividers.multiply / dividers.divide / dividers.output, 3)

    nearest = min(candidates, key=lambda dividers: abs(compute_mhz(dividers) - clock_mhz))
    if compute_mhz(nearest) != round(clock_mhz, 3):
        raise ValueError(
            f"clock_mhz={clock_mhz:g} cannot be derived from {input_mhz:g} MHz; "
            f"the nearest is {compute_mhz(nearest):g}"
        )
    return nearest
