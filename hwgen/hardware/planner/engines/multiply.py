"""The product of two streams."""

from hwgen.hardware.planner.design import Storage
from hwgen.hardware.planner.engine import Engine
from hwgen.hardware.planner.resource_estimate import ResourceEstimate
from hwgen.hardware.planner.stages import estimate_product_resources
from hwgen.network.nodes import Multiply


class MultiplyEngine(Engine):
    """A spike gates the other operand. Two wider operands take a multiplier per lane."""

    implementation = "multiply"
    head_type = Multiply
    supports_multiple_pixels = True

    def estimate_head_resources(self) -> ResourceEstimate:
        resources, (left, right) = super().estimate_head_resources(), self.inputs
        if left.is_spikes or right.is_spikes:
            return resources
        product = estimate_product_resources(left.bits, Storage(right.bits, right.signed))
        return resources + product * self.active_lanes
