"""What the engines that compute weighted sums have in common."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from hwgen.hardware.planner.arithmetic import MAX_AUTO_GATED_BITS, LaneShape
from hwgen.hardware.planner.design import Storage
from hwgen.hardware.planner.engine import INGRESS, Engine
from hwgen.hardware.planner.geometry import (
    ceil_div,
    count_beats,
    count_pixel_slots,
    count_pixels,
    split_axis,
)
from hwgen.hardware.planner.resource_estimate import ResourceEstimate
from hwgen.hardware.planner.stages import estimate_product_resources
from hwgen.network.nodes import Synapse
from hwgen_common.formats.engine_records import Adders, Folding, Products

# The registers that fan an array's inputs out serve about this many synapses each.
TILE_SYNAPSES = 64

# Wider inputs always take multipliers.
_MAX_GATED_BITS = 8

# Real inputs are correlated, which unbalances the ports, and their mean is known only from a few
# hundred samples. Both errors grow with the standard deviation of a sample's non-zero inputs.
_MARGIN_DEVIATIONS = 0.4


class SynapseEngine(Engine):
    """An array of `folding.lanes` accumulators, each of which adds `terms` products per cycle.

    With fewer lanes than output channels, the input is read once for each fold of the outputs.
    The array is replicated for each step and pixel that shares a read of the weights.
    """

    head_type = Synapse

    @property
    def operator(self) -> str:
        return "dense" if self.synapse.is_dense else "conv"

    @property
    def consumes_whole_frame(self) -> bool:
        return self.synapse.is_dense

    @property
    def has_external_weights(self) -> bool:
        return self.synapse.name in self.design.external_nodes

    @property
    def is_applicable(self) -> bool:
        return self.supports_external_weights or not self.has_external_weights

    def _describe_head(self) -> list[str]:
        return [f"accumulators: {self.folding.lanes}", f"inputs per cycle: {self.terms}"]

    @property
    def terms(self) -> int:
        """The inputs that each accumulator takes per cycle."""
        raise NotImplementedError

    @property
    def replicas(self) -> int:
        """The accumulators that share each weight and its mask logic, by pixel and then by step."""
        return self.folding.pixels * self.folding.steps

    @property
    def input_sets(self) -> int:
        """The lanes are split evenly into this many sets, and each set has inputs of its own."""
        return 1

    @cached_property
    def input_shape(self) -> tuple[int, ...]:
        """(channels, height, width). A dense layer sees one pixel: its input in stream order."""
        source = self.inputs[0]
        if not self.synapse.is_dense:
            return source.shape
        return count_pixels(source) * self._source_slots, 1, 1

    @property
    def _source_slots(self) -> int:
        """Values per pixel at a dense layer's input. An image keeps its producer's padding."""
        source = self.inputs[0]
        if count_pixels(source) == 1:
            return source.shape[0]
        return count_pixel_slots(source, self.source_width)

    def reshape_as_kernels(self, values: np.ndarray) -> np.ndarray:
        """Rows in the order of a weight's inputs, as [row, channel, kernel row, kernel column]."""
        if not self.synapse.is_dense:
            return values.reshape(len(values), *self.synapse.weights.shape[1:])
        by_pixel = values.reshape(len(values), self.inputs[0].shape[0], -1).swapaxes(1, 2)
        return split_axis(by_pixel, 2, self._source_slots).reshape(len(values), -1, 1, 1)

    @property
    def in_pixels(self) -> int:
        return 1 if self.synapse.is_dense else super().in_pixels

    @property
    def in_beats(self) -> int:
        channels, height, width = self.input_shape
        return height * width * ceil_div(channels, self.folding.in_width) // self.in_pixels

    def list_width_conversions(self, operand: int, source_width: int) -> list[tuple[int, int]]:
        width = self.folding.in_width
        if not self.synapse.is_dense or source_width == width:
            return super().list_width_conversions(operand, source_width)
        is_widened = source_width < width
        return [(width, count_beats(self.inputs[0], source_width) if is_widened else self.in_beats)]

    @property
    def fold_groups(self) -> int:
        """The output beats of one pixel of a fold."""
        return ceil_div(self.folding.lanes, self.folding.out_width)

    @property
    def burst_beats(self) -> int:
        return self.fold_groups * self.folding.pixels // self.out_pixels

    @property
    def folds(self) -> int:
        return ceil_div(self.groups, self.fold_groups)

    @property
    def bursts(self) -> int:
        return count_pixels(self.output) * self.folds // self.folding.pixels

    @property
    def weight_slots(self) -> int:
        return self.folding.lanes * self.terms // self.weight_ports

    def _fold_weights(self, by_cycle: np.ndarray) -> np.ndarray:
        """[output, row within a fold, term] as [row, slot]."""
        by_fold = split_axis(by_cycle, 0, self.folding.lanes)
        return by_fold.transpose(0, 2, 1, 3).reshape(self.weight_rows, self.weight_slots)

    @cached_property
    def lane_shape(self) -> LaneShape:
        node, folding = self.synapse, self.folding
        is_plain_sum = self.inputs[0].is_spikes and self.design.fault_masks == "baked"
        return LaneShape(
            terms=self.terms,
            source=self.inputs[0],
            weight_bits=node.weight_bits,
            total_bits=self.design.types[node.name].bits,
            products=folding.products,
            adders=folding.adders,
            family=self.design.family,
            is_pregated=self.is_event_driven and is_plain_sum and folding.adders != "simd",
        )

    @property
    def tile_lanes(self) -> int:
        shared_lanes = self.lane_shape.shared_lanes
        synapses = shared_lanes * self.terms * self.replicas
        return shared_lanes * max(1, TILE_SYNAPSES // synapses)

    def list_input_foldings(self) -> Iterable[Folding]:
        """Each way to read the input. The caller sets `out_width` and `lanes`."""
        raise NotImplementedError

    def apply_folds(self, folding: Folding, out_width: int, folds: int) -> Self | None:
        """This engine with enough lanes for at most `folds` folds, or None if that is illegal."""
        channels = self.output.shape[0]
        lanes = min(channels, ceil_div(ceil_div(channels, out_width), folds) * out_width)
        update = {"out_width": out_width, "lanes": lanes}
        return replace(self, folding=folding.model_copy(update=update))

    def list_candidates(self, target_cycles: float) -> Iterator[Self]:
        """For each input folding, the few largest fold counts that may meet `target_cycles`."""
        widths, values = self.list_output_widths(), self.frames * self.output.size
        # Not every width is legal for a grouped convolution, so it tries them all.
        if self.synapse.groups == 1:
            # Where block RAM is short, wider beats let the membranes fill UltraRAM rows.
            count = 4 if self.design.placements else 2
            widths = [w for w in widths if values / w <= target_cycles][:count] or widths[-1:]
        for folding, width in itertools.product(self.list_input_foldings(), widths):
            groups = ceil_div(self.output.shape[0], width)
            # A fold takes at least as long as one that has a single beat to unload.
            if smallest := self.apply_folds(folding, width, groups):
                limit = min(
                    groups, target_cycles * groups / smallest.estimate_budgeted_cycles() + 1
                )
                for folds in sorted({max(1, int(limit) - fewer) for fewer in range(3)} | {1}):
                    if candidate := self.apply_folds(folding, width, folds):
                        yield candidate

    def list_arithmetic_variants(self, *, use_primitives: bool) -> Iterator[Self]:
        source = self.inputs[0]
        products: list[Products] = ["auto"]
        if MAX_AUTO_GATED_BITS < source.bits <= _MAX_GATED_BITS:
            products.append("gated")
        if 1 < source.bits <= _MAX_GATED_BITS and not source.signed:
            products.append("packed")
        adders: list[Adders] = ["binary"]
        if use_primitives and not source.signed:
            adders += ["ternary", "simd"]
        for product, adder in itertools.product(products, adders):
            update = {"products": product, "adders": adder}
            variant = replace(self, folding=self.folding.model_copy(update=update))
            shape = variant.lane_shape
            if adder == "simd" and not (shape.is_gated and shape.cascade_slices):
                continue
            if product != "packed" or shape.shared_lanes > 1:
                yield variant

    @property
    def head_cycles(self) -> int:
        return self.lane_shape.latency + 11 + self.design.read_latency

    def _list_sample_events(self) -> np.ndarray:
        """The non-zero inputs that take cycles, in a sample at each quantile of the activity."""
        densities = self.activity.sample_densities
        if not self.is_event_driven or densities is None:
            return np.zeros(1)
        return self.frames * self.bursts * self.activity.window_size * densities

    @property
    def margin_events(self) -> float:
        """The non-zero inputs per sample that the search allows for, beyond their mean."""
        return _MARGIN_DEVIATIONS * float(self._list_sample_events().std())

    @property
    def target_margin(self) -> float:
        """A hidden dense layer's load varies, which `margin_events` misses without statistics."""
        is_hidden = self.synapse.is_dense and self.sources != (INGRESS,)
        is_unmeasured = self.is_event_driven and self.activity.sample_densities is None
        return 0.85 if is_hidden and is_unmeasured else super().target_margin

    def estimate_budgeted_cycles(self) -> float:
        margin_cycles = self.margin_events / self.terms if self.is_event_driven else 0
        return self.estimate_cycles() + margin_cycles

    def list_sample_cycles(self) -> np.ndarray:
        events = self._list_sample_events()
        # A FIFO in front of the engine averages the load over the samples that it holds.
        smoothing = math.sqrt(1 + self.input_fifo_frames / self.frames)
        return self.estimate_cycles() + (events - events.mean()) / self.terms / smoothing

    def count_synaptic_operations(self) -> float:
        per_step = self.synapse.weights.size * count_pixels(self.output)
        return per_step * self.frames * self.activity.density

    def estimate_head_resources(self) -> ResourceEstimate:
        node, folding, shape = self.synapse, self.folding, self.lane_shape
        terms, replicas, input_bits = self.terms, self.replicas, shape.source.bits
        set_lanes = folding.lanes // self.input_sets
        lanes = ceil_div(set_lanes, shape.shared_lanes) * shape.shared_lanes * self.input_sets
        lane = shape.estimate_resources()
        usage = replace(lane, dsps=lane.dsps * lanes / folding.lanes) * (folding.lanes * replicas)

        # The replicas of a lane share its mask logic.
        if mask := self.design.masks[node.name]:
            luts_per_bit = 1 if mask.bits <= 5 or not mask.palette else 2
            usage += ResourceEstimate(luts=luts_per_bit * node.weight_bits * terms * folding.lanes)
        tiles = ceil_div(set_lanes, self.tile_lanes)
        input_sum = ResourceEstimate(
            luts=terms * (input_bits + 1) + 10,
            ffs=(3 + tiles * (not shape.is_pregated)) * terms * input_bits,
        )
        queued_totals = max(0, folding.lanes * folding.pixels - folding.out_width) * folding.steps
        usage += input_sum * (self.input_sets * replicas)
        usage += ResourceEstimate(luts=1, ffs=1) * (queued_totals * shape.total_bits / 3)

        zero_point = self.design.parameters[node.name]["zero_point"]
        correction = ResourceEstimate(luts=shape.total_bits, ffs=4 * shape.total_bits)
        products = self.active_lanes
        if zero_point.constant is not None:
            # A constant includes the weights' bias, and lanes with equal inputs share its product.
            constant = zero_point.constant + (1 << node.weight_bits - 1)
            zero_point = Storage(constant.bit_length(), False, constant)
            products = self.active_lanes if self.input_sets > 1 else self.out_pixels
        product = estimate_product_resources(
            shape.total_bits, zero_point, in_logic=self.design.logic_multipliers
        )
        return usage + (correction * self.active_lanes + product * products) * folding.steps
