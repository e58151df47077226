"""Choosing which memories `auto` corrects: the highest SDC rate for the least area first."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

from hwgen.hardware.planner.design import CONTROL_KEY, Design
from hwgen.hardware.planner.memory_layout import CHECKSUMS, get_state_layout
from hwgen.hardware.planner.plan import Plan
from hwgen.hardware.planner.resources import estimate_plan_resources
from hwgen.network.nodes import Neuron
from hwgen_common.formats.memory_records import Correction
from hwgen_common.formats.records import LUTS_PER_DSP

# By (node name, field), the sum over its stored bits of the fraction of classes that an upset
# changes. The fields "control" and "buffer" of an engine's first node stand for its RTL state.
SdcRates = Mapping[tuple[str, str], float]

# The growth in area and in RAM that `auto` plans for: 20 %, less the cost model's error.
_MAX_OVERHEAD = 0.16
_BLOCK_AREA, _ULTRA_BLOCKS = 180, 16
# An upset in a state memory is overwritten within a sample; one in a table affects every sample.
_DEFAULT_STATE_SDC_RATE = 0.01
# An upset in control state misaligns every later result. Where no campaign has measured that rate,
# it is this fraction of the memories' rate, as on the paper's MLP.
_DEFAULT_CONTROL_SDC_RATE = 0.5


def replace_design(plan: Plan, design: Design) -> Plan:
    """`plan` with the same folding, for a design that differs only in protection."""
    return replace(
        plan, design=design, engines=tuple(replace(e, design=design) for e in plan.engines)
    )


def remove_protection(plan: Plan) -> Plan:
    return replace_design(plan, replace(plan.design, protection="none", corrections={}))


def select_corrections(
    plan: Plan, sdc_rates: SdcRates | None, fits: Callable[[Plan], bool]
) -> Plan:
    """`plan` with as many corrections as its overhead and `fits` allow. The rest is detected."""
    area_limit, block_limit = (
        n * (1 + _MAX_OVERHEAD) for n in _measure_size(remove_protection(plan))
    )
    base_area, base_blocks = _measure_size(plan)

    def add_correction(to_plan: Plan, key: str, correction: Correction) -> Plan:
        corrections = {**to_plan.design.corrections, key: correction}
        return replace_design(to_plan, replace(to_plan.design, corrections=corrections))

    def estimate_cost(key: str, correction: Correction) -> float:
        area, blocks = _measure_size(add_correction(plan, key, correction))
        return max(1.0, area - base_area + _BLOCK_AREA * (blocks - base_blocks))

    rates_by_key = _sum_sdc_rates(plan, sdc_rates)
    external_keys = {table.key for table in plan.tables if table.is_external}
    table_keys = {table.key for table in plan.tables}
    options: list[tuple[float, str, Correction]] = []
    for key in {key for key, value in rates_by_key.items() if value} - external_keys:
        corrections: list[Correction] = ["triplicate"] if key == CONTROL_KEY else ["secded"]
        corrections += ["scrub"] if key in table_keys else []
        cost, correction = min((estimate_cost(key, option), option) for option in corrections)
        options.append((-rates_by_key[key] / cost, key, correction))

    def add_corrections(to_plan: Plan, steps: list[tuple[str, Correction]]) -> Plan:
        for key, correction in steps:
            candidate = add_correction(to_plan, key, correction)
            area, blocks = _measure_size(candidate)
            if area <= area_limit and blocks <= max(block_limit, base_blocks) and fits(candidate):
                to_plan = candidate
        return to_plan

    def sum_corrected_rates(candidate: Plan) -> float:
        return sum(rates_by_key[key] for key in candidate.design.corrections)

    # Taken by SDC rate per area, small memories can leave no room for the most critical one.
    by_ratio = [(key, correction) for _, key, correction in sorted(options)]
    by_rate = sorted(by_ratio, key=lambda step: -rates_by_key[step[0]])
    protected = max(
        (add_corrections(plan, steps) for steps in (by_ratio, by_rate)), key=sum_corrected_rates
    )
    # Any area that remains upgrades background correction to correction on every read.
    scrubbed_keys = [key for key, value in protected.design.corrections.items() if value == "scrub"]
    protected = add_corrections(protected, [(key, "secded") for key in scrubbed_keys])
    corrected_fraction = sum_corrected_rates(protected) / (sum(rates_by_key.values()) or 1)
    note = (
        f"protection 'auto' corrects {len(protected.design.corrections)} of {len(rates_by_key)} "
        f"groups of stored bits, which cause {corrected_fraction:.0%} "
        f"of the {'estimated' if sdc_rates is None else 'measured'} SDC rate; errors in the "
        "other memories are detected"
    )
    return replace(protected, notes=(*plan.notes, note))


def _measure_size(plan: Plan) -> tuple[float, float]:
    """The area, and the RAM in 18 Kb blocks."""
    usage = estimate_plan_resources(plan)
    return usage.luts + LUTS_PER_DSP * usage.dsps, usage.bram18 + _ULTRA_BLOCKS * usage.urams


def _sum_sdc_rates(plan: Plan, sdc_rates: SdcRates | None) -> dict[str, float]:
    """The SDC rate of each key of `Design.corrections`.

    Without a campaign, each of a table's n values counts as one of n random terms, so their effects
    add up to sqrt(n). A weight has an effect only when its input is not zero. Campaigns on the
    paper's MLP show that a layer is also the more sensitive, the wider its inputs are.
    """
    defaults: dict[tuple[str, str, str], float] = {}
    for table in plan.tables:
        if table.field != CHECKSUMS:
            rate = (
                table.bits * math.sqrt(math.prod(table.value_shape)) * table.engine.inputs[0].bits
            )
            rate *= table.engine.activity.density if table.is_synaptic else 1
            defaults[table.key, table.node.name, table.field] = rate
    for engine in plan.engines:
        defaults[CONTROL_KEY, engine.name, "control"] = 0.0
        neurons = [node for node in engine.chain if isinstance(node, Neuron)]
        sites = {engine.get_membrane_buffer(node): (node.name, "membrane") for node in neurons}
        for buffer in engine.list_buffers(plan.design):
            site = sites.get(buffer, (engine.name, "buffer"))
            defaults[get_state_layout(engine, buffer).key, *site] = _DEFAULT_STATE_SDC_RATE
    totals: dict[str, float] = defaultdict(float)
    for (key, node_name, field), default in defaults.items():
        totals[key] += default if sdc_rates is None else sdc_rates.get((node_name, field), 0.0)
    if not any(field == "control" for _, field in sdc_rates or ()):
        totals[CONTROL_KEY] = _DEFAULT_CONTROL_SDC_RATE * sum(totals.values())
    return totals
