"""Planning a design together with the placement and the protection of its memories."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from hwgen.errors import HwgenError
from hwgen.hardware.boards.board import Board
from hwgen.hardware.planner.design import Design
from hwgen.hardware.planner.memory_map import MemoryMap
from hwgen.hardware.planner.memory_placement import fits_each_layer_in_slr, list_placed_designs
from hwgen.hardware.planner.placement import assign_slrs, has_slrs
from hwgen.hardware.planner.plan import Plan
from hwgen.hardware.planner.protection import SdcRates, select_corrections
from hwgen.hardware.planner.search import DoesNotFit, find_exceeded_resource
from hwgen_common.formats.memory_records import Protection, WeightStorage

_ADDRESSABLE_MB = 4096


@dataclass(frozen=True)
class MemoryOptions:
    """`sdc_rates`, from a campaign, guides `protection="auto"`."""

    protection: Protection = "detect"
    weights: WeightStorage = "auto"
    sdc_rates: SdcRates | None = None


def plan_memories(
    design: Design,
    board: Board,
    plan_design: Callable[[Design], Plan],
    sdc_rates: SdcRates | None = None,
) -> Plan:
    """The plan of the first storage for `design` that fits. `plan_design` raises DoesNotFit.

    On a board with several dies, an on-chip storage whose engines fit the dies comes first.
    """
    errors: list[HwgenError] = []
    candidates = list_placed_designs(design, board)
    for candidate in candidates:
        try:
            plan = _plan_protected(candidate, board, plan_design, sdc_rates)
        except DoesNotFit as error:
            errors.append(error)
        except HwgenError as error:
            # External weights are too slow for the target, and more of them would be slower.
            if not candidate.external_nodes or design.weights == "external":
                raise
            raise DoesNotFit(
                f"{errors[0] if errors else f'the weights do not fit in the RAM of {board.name}'}; "
                f"with external weights, {error}"
            ) from None
        else:
            if board.slrs and not has_slrs(plan):
                same_masks = (d for d in candidates if d.any_fault_map == candidate.any_fault_map)
                plan = _plan_for_slrs(same_masks, board, plan_design, sdc_rates) or plan
            return replace(plan, notes=(*plan.notes, *_describe_storage(plan, design, board)))
    raise errors[-1 if errors and design.weights == "auto" and board.external_memory else 0]


def _plan_for_slrs(
    designs: Iterable[Design],
    board: Board,
    plan_design: Callable[[Design], Plan],
    sdc_rates: SdcRates | None,
) -> Plan | None:
    """The plan of the first of `designs` whose weights are on chip and whose engines fit dies."""
    for design in designs:
        if not design.external_nodes and fits_each_layer_in_slr(design, board):
            with suppress(HwgenError):
                if has_slrs(plan := _plan_protected(design, board, plan_design, sdc_rates)):
                    return plan
    return None


def _plan_protected(
    design: Design, board: Board, plan_design: Callable[[Design], Plan], sdc_rates: SdcRates | None
) -> Plan:
    plan = plan_design(design)
    size_mb = min(
        board.external_memory.size_mb if board.external_memory else _ADDRESSABLE_MB, _ADDRESSABLE_MB
    )
    if (image_bytes := MemoryMap(plan).external_bytes) > size_mb << 20:
        raise DoesNotFit(
            f"the design does not fit {board.name}: it needs {image_bytes >> 20:,} MB of external "
            f"memory, more than the {size_mb:,} available"
        )
    if design.protection != "auto":
        return plan

    def place_engines(corrected: Plan) -> Plan | None:
        return assign_slrs(corrected, board) if has_slrs(corrected) else corrected

    def fits(corrected: Plan) -> bool:
        return not find_exceeded_resource(corrected, board) and bool(place_engines(corrected))

    return place_engines(select_corrections(plan, sdc_rates, fits)) or plan


def _describe_storage(plan: Plan, requested: Design, board: Board) -> list[str]:
    design, notes = plan.design, []
    if design.any_fault_map != requested.any_fault_map:
        notes.append(
            f"masks that hold any fault map do not fit {board.name}, so this design's masks hold "
            "only weights that are stuck at full scale or at zero"
        )
    for placement, memory in (("ultra", "UltraRAM"), ("external", "external memory")):
        if names := [name for name, value in design.placements.items() if value == placement]:
            notes.append(f"the weights of {', '.join(names)} are in {memory}, which the host loads")
    return notes
