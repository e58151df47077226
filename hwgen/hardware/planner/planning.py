"""Planning a model for a board."""

import math
from contextlib import suppress
from dataclasses import replace

from hwgen.errors import HwgenError
from hwgen.hardware.boards.board import Board
from hwgen.hardware.planner.design import Design
from hwgen.hardware.planner.memory_planning import MemoryOptions, plan_memories
from hwgen.hardware.planner.plan import Plan
from hwgen.hardware.planner.protection import SdcRates
from hwgen.hardware.planner.search import (
    DoesNotFit,
    PlanSearch,
    check_budget,
    choose_plan,
)
from hwgen.network.activity import (
    DEFAULT_DENSITY,
    ActivityProfile,
    create_activity_profile,
    generate_random_inputs,
    measure_activity,
)
from hwgen.network.model import Model
from hwgen.network.nodes import INPUT
from hwgen_common.formats.manifest import FaultMasks

# The most values that are computed to measure the activity under random inputs.
_MAX_ACTIVITY_VALUES = 1 << 22

# Yosys does not use the registers of an ECP5's multiplier, and its path then takes about 7.6 ns.
_MAX_ECP5_MULTIPLIER_MHZ = 125

_DEFAULT_MEMORY = MemoryOptions()


def plan_model(
    model: Model,
    board: Board,
    fault_masks: FaultMasks = "rom",
    target_cycles: float | None = None,
    density: float | None = None,
    target_latency: float | None = None,
    memory: MemoryOptions = _DEFAULT_MEMORY,
) -> Plan:
    """The cheapest plan that meets the targets. `density` replaces the model's input density."""
    activity = create_activity_profiles(model, density)
    design = Design(
        model.network,
        fault_masks,
        fault_masks == "ram",
        board.family,
        memory.protection,
        memory.weights,
        logic_multipliers=board.family == "ecp5" and board.clock_mhz > _MAX_ECP5_MULTIPLIER_MHZ,
    )
    try:
        return _plan_design(
            design, activity, board, target_cycles, target_latency, memory.sdc_rates
        )
    except DoesNotFit as error:
        options = _list_fitting_options(design, activity, board, target_cycles, target_latency)
        advice = f"it fits with {', or with '.join(options)}" if options else _NO_OPTION_ADVICE
        raise DoesNotFit(f"{error}; {advice}") from None


_NO_OPTION_ADVICE = "no build option makes it fit, so use fewer weight bits or a larger board"


def _plan_design(
    design: Design,
    activity: dict[str, ActivityProfile],
    board: Board,
    target_cycles: float | None,
    target_latency: float | None,
    sdc_rates: SdcRates | None = None,
) -> Plan:
    def plan_storage(candidate: Design) -> Plan:
        return choose_plan(candidate, activity, board, target_cycles, target_latency)

    return plan_memories(design, board, plan_storage, sdc_rates)


def create_activity_profiles(model: Model, density: float | None) -> dict[str, ActivityProfile]:
    """The activity at each synapse's input: as the model records it, or under random inputs."""
    network, densities, statistics = model.network, model.activity, model.statistics
    if density is not None or INPUT not in densities:
        density = DEFAULT_DENSITY if density is None else density
        count = min(max(_MAX_ACTIVITY_VALUES // network.values_per_sample, 1), 32)
        inputs = generate_random_inputs(network, density, range(count))
        activity = measure_activity(network, inputs)
        densities = activity.compute_densities() | {INPUT: density}
        statistics = activity.compute_statistics()
    return {n.name: create_activity_profile(n, densities, statistics) for n in network.synapses}


def _list_fitting_options(
    design: Design,
    activity: dict[str, ActivityProfile],
    board: Board,
    target_cycles: float | None,
    target_latency: float | None,
) -> list[str]:
    """Changes to the build options, each of which has been planned and fits `board`."""

    def fits(candidate: Design, cycles: float | None, latency: float | None) -> bool:
        try:
            _plan_design(candidate, activity, board, cycles, latency)
        except HwgenError:
            return False
        return True

    def plan_fastest(candidate: Design) -> Plan:
        search = PlanSearch(candidate, activity, board)
        return check_budget(search.search_within_budget(target_cycles or 1), board)

    options = []
    if target_cycles or target_latency:
        with suppress(DoesNotFit):
            plan = plan_memories(design, board, plan_fastest)
            slower = (math.ceil(plan.estimate_cycles() * factor) for factor in (1.04, 1.2, 2, 16))
            if cycles := next((n for n in slower if fits(design, n, None)), None):
                options.append(
                    f"target_cycles={cycles}" + " and no target_latency" * bool(target_latency)
                )
    baked = replace(design, fault_masks="baked", any_fault_map=False)
    if design.fault_masks != "baked" and fits(baked, target_cycles, target_latency):
        options.append("fault_masks='baked'")
    return options
