"""An estimate of FPGA resources, in 6-input LUTs, that can be added and scaled."""

import math
from dataclasses import astuple, dataclass

from hwgen_common.formats.records import Resources

# An ECP5 has 4-input LUTs, and spends one on every bit of a carry chain.
_LUTS_BY_FAMILY = {"xcup": 1.0, "xc7": 1.0, "ecp5": 1.9}


@dataclass(slots=True)
class ResourceEstimate:
    luts: float = 0
    ffs: float = 0
    bram18: float = 0
    urams: float = 0
    dsps: float = 0

    def __add__(self, other: "ResourceEstimate") -> "ResourceEstimate":
        return ResourceEstimate(
            self.luts + other.luts,
            self.ffs + other.ffs,
            self.bram18 + other.bram18,
            self.urams + other.urams,
            self.dsps + other.dsps,
        )

    def __mul__(self, n: float) -> "ResourceEstimate":
        return ResourceEstimate(
            self.luts * n, self.ffs * n, self.bram18 * n, self.urams * n, self.dsps * n
        )

    def compute_cost(self, prices: "ResourceEstimate") -> float:
        logic = self.luts * prices.luts + self.ffs * prices.ffs + self.dsps * prices.dsps
        return logic + self.bram18 * prices.bram18 + self.urams * prices.urams

    def is_within(self, budget: Resources) -> bool:
        """Whether this fits `budget`, on a family with 6-input LUTs."""
        logic_fits = (
            self.luts <= budget.luts and self.ffs <= budget.ffs and self.dsps <= budget.dsps
        )
        return logic_fits and self.bram18 <= budget.bram18 and self.urams <= budget.urams

    def to_resources(self, family: str) -> Resources:
        """Whole cells of `family`."""
        luts, ffs, bram18, urams, dsps = map(math.ceil, astuple(self))
        luts = round(luts * _LUTS_BY_FAMILY[family])
        return Resources(luts=luts, ffs=ffs, bram18=bram18, urams=urams, dsps=dsps)
