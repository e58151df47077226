"""Fault lists from users' CSV files. A campaign's own faults.csv is a valid one."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from hwgen.data.csv_tables import CsvTable, read_table
from hwgen.errors import HwgenError
from hwgen.experiments.campaigns.faults import (
    BIT_KINDS,
    FAULT,
    FLIP,
    KINDS,
    MAX_FAULTS,
    PERMANENT,
)
from hwgen.experiments.campaigns.names import normalize_name, parse_kind, parse_target
from hwgen.experiments.campaigns.sampling import FaultList
from hwgen.experiments.campaigns.sites import FaultSite

_REQUIRED_COLUMNS = ("layer", "target", "index", "kind")
_OPTIONAL_COLUMNS = ("node", "bit", "step")
_COLUMN_ALIASES = {"parameter": "target", "site": "target", "type": "kind", "time_step": "step"}
_NUMBER = r"\s*[0-9]{1,18}\s*"
# Without brackets, 1,234 could be a position or a number.
_POSITION = re.compile(rf"[\[(]({_NUMBER}(?:[,;]{_NUMBER})*),?\s*[\])]")


def read_fault_table(path: Path) -> CsvTable:
    table = read_table(path, _REQUIRED_COLUMNS, _OPTIONAL_COLUMNS, _COLUMN_ALIASES)
    if not 1 <= len(table) <= MAX_FAULTS:
        raise HwgenError(f"{path} lists {len(table):,} faults; give 1 to {MAX_FAULTS:,}")
    return table


def resolve_fault_list(
    table: CsvTable, sites: Sequence[FaultSite], steps: int, cycle_count: int = 1
) -> FaultList:
    """Each row is one fault, which represents only itself."""
    find_site = cache(lambda *names: _find_site(sites, *names))
    find_kind = cache(lambda name: KINDS.index(parse_kind(name)))
    numbers, kinds, indices = [], [], list(table.columns["index"])
    for row, cells in enumerate(table.iterate_rows()):
        try:
            numbers.append(find_site(cells["layer"], cells["node"], cells["target"]))
            kinds.append(find_kind(cells["kind"]))
            if position := _POSITION.fullmatch(cells["index"]):
                indices[row] = str(_flatten_position(sites[numbers[-1]], position[1]))
        except HwgenError as error:
            table.raise_row_error(row, str(error))
    table = CsvTable(table.path, table.columns | {"index": indices}, table.lines)
    faults = np.zeros(len(table), FAULT)
    faults["site"], faults["kind"] = numbers, kinds
    properties = [(site.size, site.bits, site.target == "spike", site.is_state) for site in sites]
    sizes, widths, is_spike, is_state = np.array(properties)[numbers].T
    is_neuron_kind = faults["kind"] >= len(BIT_KINDS)
    needs_bit = (widths > 1) & ~is_neuron_kind
    table.check_rows(is_neuron_kind & (is_spike == 0), "dead and saturated need the target spike")
    table.check_rows((faults["kind"] != FLIP) & (is_state == 1), "state in RTL takes only flip")
    table.check_rows(~table.find_filled_cells("bit") & needs_bit, "give the bit; 0 is the lowest")
    table.check_rows(~table.find_filled_cells("index"), "give the index, flat or as [row, column]")
    faults["index"] = _read_bounded_column(table, "index", sizes)
    faults["bit"] = _read_bounded_column(table, "bit", widths)
    times = _read_bounded_column(table, "step", np.where(is_state, cycle_count, steps))
    faults["step"] = np.where(table.find_filled_cells("step") | (is_state == 1), times, PERMANENT)
    return FaultList(faults, np.bincount(numbers, minlength=len(sites)))


def _find_site(sites: Sequence[FaultSite], layer: str, node: str, target: str) -> int:
    """`node`, or else `layer`, names a node; `layer` may also name the synapse before it."""
    target_names = {normalize_name(site.target_name): site.target_name for site in sites}
    target, name = target_names.get(normalize_name(target)) or parse_target(target), node or layer
    candidates = {number: site for number, site in enumerate(sites) if site.target_name == target}
    for fold_case in (str, str.casefold):
        for attribute in ("node",) if node else ("node", "layer"):
            matches = [
                number
                for number, site in candidates.items()
                if fold_case(getattr(site, attribute)) == fold_case(name)
            ]
            if len(matches) == 1:
                return matches[0]
            if matches:
                choices = " or ".join(candidates[number].node for number in matches)
                raise HwgenError(f"{name} has more than one {target}; name {choices}")
    choices = ", ".join(dict.fromkeys(s.node if node else s.layer for s in candidates.values()))
    raise HwgenError(f"{name[:80]!r} has no {target}; these have one: {choices or 'none'}")


def _flatten_position(site: FaultSite, text: str) -> int:
    position, shape = [int(number) for number in re.split("[,;]", text)], site.shape
    if len(position) == 1 and shape[1:] == (1, 1):  # one value per channel of an image
        shape = shape[:1]
    if len(position) != len(shape) or any(np.greater_equal(position, shape)):
        raise HwgenError(f"{position} is not in {site.node}'s {site.target} of {list(shape)}")
    return int(np.ravel_multi_index(position, shape))


def _read_bounded_column(table: CsvTable, column: str, limits: np.ndarray) -> np.ndarray:
    values = table.parse_integers(column, empty=0)
    for row in np.flatnonzero((values < 0) | (values >= limits))[:1]:
        table.raise_row_error(row, f"{column} must be 0 to {limits[row] - 1}, not {values[row]}")
    return values
