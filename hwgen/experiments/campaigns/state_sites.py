"""The fault sites that exist only in RTL: flip-flops, buffers, membranes and lookup tables."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hwgen.experiments.campaigns.sites import FaultSite, map_layers
from hwgen.network.graph import Network
from hwgen_common.formats.manifest import read_manifest
from hwgen_sim.sources import StateElement
from hwgen_sim.upsets import Upset, find_bank_elements, list_core_state

# The node of the state outside the engines: the ports, the registers and the links between engines.
CORE_NODE = "(core)"


@dataclass(frozen=True, eq=False)
class CoreState:
    """A site's bits are those of its `members` of `elements`, one after the other."""

    elements: list[StateElement]
    members: dict[FaultSite, np.ndarray]

    def locate_upsets(self, site: FaultSite, faults: np.ndarray) -> list[Upset]:
        members = self.members[site]
        starts = np.cumsum([0, *(_count_bits(self.elements[index]) for index in members)])
        positions = np.searchsorted(starts, faults["index"], side="right") - 1
        widths = np.array([self.elements[index].width for index in members])[positions]
        rows, bits = np.divmod(faults["index"] - starts[positions], widths)
        columns = np.column_stack([members[positions], rows, bits, faults["step"]])
        return [Upset(*row) for row in columns.tolist()]

    def name_signal(self, upset: Upset) -> str:
        element = self.elements[upset.element]
        row = "" if element.depth is None else f"[{upset.row}]"
        return f"{'.'.join([*element.path, element.name])}{row}[{upset.bit}]"


def read_core_state(build_directory: Path, network: Network) -> CoreState:
    """One site for each engine and target. The parameter memories are left to the fast path."""
    manifest, layers = read_manifest(build_directory), map_layers(network)
    elements = list_core_state(build_directory, manifest)
    tables = set(find_bank_elements(elements, manifest).values())
    engines = {e.module.removeprefix(f"{manifest.prefix}_"): e.name for e in manifest.engines}
    groups: dict[tuple[str, str], list[int]] = {}
    for index, element in enumerate(elements):
        if index not in tables:
            node = next((engines[name] for name in element.path if name in engines), CORE_NODE)
            groups.setdefault((node, _classify_element(element)), []).append(index)
    members = {}
    for (node, target), indices in groups.items():
        site = FaultSite(
            layer=layers.get(node, node),
            node=node,
            target=target,
            shape=(sum(_count_bits(elements[index]) for index in indices),),
            bits=1,
            is_state=True,
        )
        members[site] = np.array(indices)
    return CoreState(elements, members)


def _count_bits(element: StateElement) -> int:
    return element.width * (element.depth or 1)


def _classify_element(element: StateElement) -> str:
    if element.depth is None:
        return "control" if element.has_reset else "pipeline"
    if not element.is_written:
        return "table"
    return "membrane" if element.path and "membranes" in element.path[-1] else "buffer"
