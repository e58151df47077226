"""Choosing each engine's implementation and parallelism, for a target or for a board."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import cache
from operator import itemgetter, methodcaller

from hwgen.errors import HwgenError
from hwgen.hardware.boards.board import Board
from hwgen.hardware.planner.design import Design
from hwgen.hardware.planner.engine import INGRESS, Engine
from hwgen.hardware.planner.engines import list_implementations
from hwgen.hardware.planner.partition import get_input_type, partition_network
from hwgen.hardware.planner.placement import assign_slrs
from hwgen.hardware.planner.plan import Plan, create_plan
from hwgen.hardware.planner.ports import MIN_BUS_BITS, Ingress, count_result_words
from hwgen.hardware.planner.protection import replace_design
from hwgen.hardware.planner.resource_estimate import ResourceEstimate
from hwgen.hardware.planner.resources import (
    estimate_body_resources,
    estimate_input_resources,
    estimate_plan_resources,
)
from hwgen.network.activity import ActivityProfile

# With no target, a design is made faster than the default only within both of these limits.
TARGET_UTILIZATION = 0.25
MAX_DEFAULT_AREA = 25_000

# A bisection stops when its bounds are within this ratio.
_TOLERANCE = 1.1
# The cheapest foldings of each implementation, whose arithmetic variants are then compared.
_SHORTLIST_LENGTH = 4
# A folding is not estimated in full if its head costs this much more than the cheapest engine.
_SHORTLIST_RATIO = 1.1
_MAX_PRICE_UPDATES = 8
# The factor on the cost of an engine that is larger than any one die.
_SPLIT_ENGINE_PENALTY = 2

# The price of each resource in LUTs. With no budget, it is about the resource's area on the die.
# A board's memory blocks start out cheap, and a resource's price rises while it is exceeded.
_DIE_PRICES = ResourceEstimate(luts=1, ffs=0.1, bram18=180, urams=900, dsps=100)
_BOARD_PRICES = replace(_DIE_PRICES, bram18=20, urams=100)

RESOURCE_NAMES = {
    "luts": "LUTs",
    "ffs": "flip-flops",
    "bram18": "18 Kb block RAMs",
    "urams": "UltraRAMs",
    "dsps": "DSPs",
}

_UNPLACED_NOTE = (
    "no assignment of whole engines to the dies of {board} fits, so Vivado is left to place them "
    "and the paths between dies have no added registers"
)


class DoesNotFit(HwgenError):
    """The board has too little of a resource."""


def choose_plan(
    design: Design,
    activity: Mapping[str, ActivityProfile] | None,
    board: Board,
    target_cycles: float | None = None,
    target_latency: float | None = None,
) -> Plan:
    """The cheapest plan that meets the targets, or with no target, one of the default size."""
    search = PlanSearch(design, activity, board)
    if target_cycles:
        plan = search.search_for_cycles(target_cycles)
    else:
        plan = search.search_with_prices(math.inf) if target_latency else search.search_default()
    if target_latency and plan.estimate_latency() > target_latency:
        plan = search.search_for_latency(target_latency, plan)
    return check_budget(plan, board)


def check_budget(plan: Plan, board: Board) -> Plan:
    """`plan` if it fits `board`. Otherwise raises DoesNotFit."""
    if resource := find_exceeded_resource(plan, board):
        required = getattr(estimate_plan_resources(plan).to_resources(board.family), resource)
        available = getattr(board.budget, resource)
        raise DoesNotFit(
            f"the design does not fit {board.name}: it needs {required:,} "
            f"{RESOURCE_NAMES[resource]}, {required - available:,} more than the {available:,} "
            "available"
        )
    return plan


def find_exceeded_resource(plan: Plan, board: Board, utilization: float = 1.0) -> str | None:
    """The resource that `plan` exceeds most, given all memory and `utilization` of the logic."""
    if board.budget is None:
        return None
    ratios = {
        resource: ratio / (1 if resource in ("bram18", "urams") else utilization)
        for resource, ratio in _compute_utilizations(plan, board).items()
    }
    worst = max(ratios, key=ratios.__getitem__)
    return worst if ratios[worst] > 1 else None


def _compute_utilizations(plan: Plan, board: Board) -> dict[str, float]:
    usage = estimate_plan_resources(plan).to_resources(board.family)
    return {r: getattr(usage, r) / max(getattr(board.budget, r), 0.5) for r in RESOURCE_NAMES}


class PlanSearch:
    """Plans `design` at any target. Budgets and dies are checked with its protection."""

    def __init__(
        self, design: Design, activity: Mapping[str, ActivityProfile] | None, board: Board
    ) -> None:
        self.design, self.board = design, board
        # Checks cost no cycles on chip. Engines are compared without them, so that protection
        # changes the folding only where the design would not fit.
        has_checks = design.protection in ("detect", "auto") and not design.external_nodes
        compared = replace(design, protection="none") if has_checks else design
        self.engines, self.result = partition_network(compared, activity)
        # An AMD board gets primitives, and shallow logic for its fast clock. The generic core has
        # no budget, and stays portable to other vendors' tools.
        self._is_amd_board = board.budget is not None and board.family != "ecp5"
        self._candidates: dict[Hashable, Engine] = {}
        self._estimate_resources = cache(estimate_body_resources)
        self._estimate_input = cache(estimate_input_resources)
        self._estimate_head = cache(methodcaller("estimate_head_resources"))
        self._estimate_cycles = cache(methodcaller("estimate_budgeted_cycles"))
        self._list_feasible = cache(self._list_feasible_uncached)
        self._list_variants = cache(self._list_variants_uncached)

    def search_for_cycles(self, target_cycles: float) -> Plan:
        # Engines that stall each other, as those of a recurrent loop do, need a lower target.
        engine_target, plan = target_cycles, self.search_with_prices(target_cycles)
        step = 0.95
        while plan.estimate_cycles() > target_cycles and engine_target >= 1:
            engine_target, step = engine_target * step, max(step**2, 0.25)
            plan = min(plan, self.search_with_prices(engine_target), key=Plan.estimate_cycles)
        if plan.estimate_cycles() > target_cycles:
            raise HwgenError(
                f"no design reaches target_cycles={target_cycles:g}; the fastest needs "
                f"target_cycles={math.ceil(plan.estimate_cycles())}"
            )
        return plan

    def search_for_latency(self, target_latency: float, slow_plan: Plan) -> Plan:
        """The slowest plan that is faster than `slow_plan` and meets `target_latency`."""
        slow = fast = min(slow_plan.estimate_cycles(), target_latency)
        plan, lowest = self.search_with_prices(fast), math.inf
        while plan.estimate_latency() > target_latency:
            lowest = min(lowest, plan.estimate_latency())
            if fast < 1:
                raise HwgenError(
                    f"no design reaches target_latency={target_latency:g}; the fastest needs "
                    f"target_latency={math.ceil(lowest)}"
                )
            slow, fast = fast, 2.0 ** (math.ceil(math.log2(fast)) - 1)
            plan = self.search_with_prices(fast)
        return self._bisect(plan, fast, slow, lambda p: p.estimate_latency() <= target_latency)

    def search_default(self) -> Plan:
        """The default size; smaller if that does not fit, and faster if the link can feed it."""
        board = self.board
        cycles = max(map(_estimate_default_cycles, self.engines))
        cycles = max(cycles, self._create_ingress(board.max_bus_bits).cycles)
        plan = self.search_with_prices(cycles)
        if find_exceeded_resource(plan, board):
            return self.search_within_budget(cycles)

        def is_small(candidate: Plan) -> bool:
            candidate = replace_design(candidate, self.engines[0].design)
            usage = estimate_plan_resources(candidate).to_resources(board.family)
            is_within_board = not find_exceeded_resource(candidate, board, TARGET_UTILIZATION)
            return is_within_board and usage.area <= MAX_DEFAULT_AREA

        if not board.link_bytes_per_second or not is_small(plan):
            return plan
        link_cycles = plan.wire.sample_bytes / board.link_bytes_per_second * board.clock_mhz * 1e6
        if link_cycles >= cycles:
            return plan
        return self._bisect(plan, cycles, link_cycles, is_small)

    def search_within_budget(self, fastest_cycles: float) -> Plan:
        """The fastest plan above `fastest_cycles` that fits the board, or else the smallest."""
        smallest = self.search_with_prices(math.inf)
        if find_exceeded_resource(smallest, self.board):
            return smallest
        return self._bisect(
            smallest,
            smallest.estimate_cycles(),
            fastest_cycles,
            lambda plan: not find_exceeded_resource(plan, self.board),
        )

    def _bisect(
        self, plan: Plan, accepted: float, rejected: float, is_accepted: Callable[[Plan], bool]
    ) -> Plan:
        """The accepted plan whose target is nearest to `rejected`. `plan` is that of `accepted`."""
        while max(accepted / rejected, rejected / accepted) > _TOLERANCE:
            target_cycles = math.sqrt(accepted * rejected)
            candidate = self.search_with_prices(target_cycles)
            if is_accepted(candidate):
                accepted, plan = target_cycles, candidate
            else:
                rejected = target_cycles
        return plan

    def search_with_prices(self, target_cycles: float) -> Plan:
        """The cheapest plan for `target_cycles` that fits the board, if some prices give one."""
        board, prices = self.board, _BOARD_PRICES if self.board.budget else _DIE_PRICES
        cheapest = unplaced = None
        factor, previous = 3.0, None
        for _ in range(1 + _MAX_PRICE_UPDATES):
            plan = self._search_cheapest(target_cycles, prices)
            if board.budget is None:
                return plan
            utilizations = _compute_utilizations(plan, board)
            resource = max(utilizations, key=utilizations.__getitem__)
            if utilizations[resource] <= 1:
                if placed := assign_slrs(plan, board):
                    return placed
                unplaced = unplaced or plan
            cheapest = cheapest or plan
            # Smaller updates converge where two resources are exceeded in turn.
            factor, previous = factor ** (1 if previous in (None, resource) else 0.6), resource
            prices = replace(prices, **{resource: getattr(prices, resource) * factor})
        if unplaced:
            return replace(unplaced, notes=(_UNPLACED_NOTE.format(board=board.name),))
        return cheapest or plan

    def _search_cheapest(self, target_cycles: float, prices: ResourceEstimate) -> Plan:
        """Each part as cheap as meets `target_cycles`, or else as fast as it can be."""
        bus_bits, max_bits = MIN_BUS_BITS, self.board.max_bus_bits
        while bus_bits < max_bits and self._create_ingress(bus_bits).bus_cycles > target_cycles / 2:
            bus_bits *= 2
        while True:
            plan = self._fold_engines(self._create_ingress(bus_bits), target_cycles, prices)
            if count_result_words(plan.wire) <= target_cycles or bus_bits == max_bits:
                return plan
            bus_bits *= 2

    def _create_ingress(self, bus_bits: int) -> Ingress:
        frames, alignment = self.design.network.frames, self.board.record_alignment
        return Ingress(get_input_type(self.design), frames, bus_bits, alignment)

    def _fold_engines(
        self, ingress: Ingress, target_cycles: float, prices: ResourceEstimate
    ) -> Plan:
        widths, folded = {INGRESS: ingress.width}, []
        for engine in self.engines:
            folded.append(
                self._fold_engine(engine, widths.get(engine.sources[0], 1), target_cycles, prices)
            )
            widths[engine.index] = folded[-1].folding.out_width
        return replace_design(create_plan(self.design, ingress, folded, self.result), self.design)

    def _fold_engine(
        self, engine: Engine, source_width: int, target_cycles: float, prices: ResourceEstimate
    ) -> Engine:
        @cache
        def compute_cost(candidate: Engine) -> float:
            usage = self._estimate_resources(candidate)
            usage += self._estimate_input(candidate, source_width)
            fits_die = any(usage.is_within(slr.budget) for slr in self.board.slrs)
            return usage.compute_cost(prices) * (1 if fits_die else _SPLIT_ENGINE_PENALTY)

        def list_cheapest(candidates: list[Engine]) -> list[Engine]:
            """The head alone is a lower bound on the cost, and is far quicker to estimate."""
            bounds = [
                self._estimate_head(candidate).compute_cost(prices) for candidate in candidates
            ]
            cheapest: list[Engine] = []
            for bound, candidate in sorted(zip(bounds, candidates, strict=True), key=itemgetter(0)):
                if cheapest and bound > _SHORTLIST_RATIO * compute_cost(cheapest[0]):
                    break
                cheapest = sorted([*cheapest, candidate], key=compute_cost)[:_SHORTLIST_LENGTH]
            return cheapest

        # Only a dense layer's layout depends on `source_width`, so others share their candidates.
        layout_width = source_width if engine.operator == "dense" else 1
        variants = [
            variant
            for candidates in self._list_feasible(engine, layout_width, target_cycles)
            for candidate in list_cheapest(candidates)
            for variant in self._list_variants(candidate)
        ]
        return min(variants, key=compute_cost)

    def _list_feasible_uncached(
        self, engine: Engine, source_width: int, target_cycles: float
    ) -> list[list[Engine]]:
        """By implementation, the candidates that meet `target_cycles`, or else the fastest."""
        timed = [
            [
                (self._estimate_cycles(candidate) / option.target_margin, candidate)
                for candidate in map(
                    self._intern, option.list_candidates(target_cycles * option.target_margin)
                )
                if not (self._is_amd_board and candidate.has_deep_logic)
            ]
            for option in list_implementations(replace(engine, source_width=source_width))
        ]
        limit = max(target_cycles, min(cycles for pairs in timed for cycles, _ in pairs))
        return [[candidate for cycles, candidate in pairs if cycles <= limit] for pairs in timed]

    def _intern(self, engine: Engine) -> Engine:
        """The first equal candidate of any target, whose estimates are already cached."""
        key = (engine.index, engine.implementation, engine.source_width, engine.folding)
        return self._candidates.setdefault(key, engine)

    def _list_variants_uncached(self, candidate: Engine) -> list[Engine]:
        return list(candidate.list_arithmetic_variants(use_primitives=self._is_amd_board))


def _estimate_default_cycles(engine: Engine) -> float:
    default = list_implementations(engine)[0]
    folded = replace(default, folding=default.get_default_folding())
    return math.ceil(folded.estimate_budgeted_cycles() / folded.target_margin)
