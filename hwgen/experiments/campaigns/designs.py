"""The design that a campaign strikes, and its fault sites."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hwgen.experiments.campaigns.faults import group_by_site
from hwgen.experiments.campaigns.sites import FaultSite, list_nominal_sites
from hwgen.experiments.campaigns.state_sites import CoreState
from hwgen.hardware.planner.plan import Plan
from hwgen.network.graph import Network
from hwgen.network.ranges import TensorType
from hwgen_common.formats.records import Resources


@dataclass(frozen=True, eq=False, kw_only=True)
class DesignUnderTest:
    """Without a `plan` there is no hardware, and `sites` are the network's nominal ones.

    `identity` distinguishes designs in a journal. `build_directory` holds the RTL, if any exists.
    An upset of state happens on one of the `cycle_count` cycles of an initiation interval.
    """

    description: str
    identity: str
    network: Network
    sites: tuple[FaultSite, ...]
    plan: Plan | None = None
    protection: str = "none"
    resources: Resources | None = None
    build_directory: Path | None = None
    state: CoreState | None = None
    cycle_count: int = 1

    @property
    def signal_types(self) -> Mapping[str, TensorType] | None:
        return None if self.plan is None else self.plan.design.types

    def name_signals(self, faults: np.ndarray) -> list[str | None]:
        """The RTL signal of each fault at a state site, and None for the others."""
        names: list[str | None] = [None] * len(faults)
        for site, members in group_by_site(self.sites, faults):
            if self.state and site.is_state:
                upsets = self.state.locate_upsets(site, faults[members])
                for member, upset in zip(members, upsets, strict=True):
                    names[member] = self.state.name_signal(upset)
        return names

    @property
    def area(self) -> int | None:
        return None if self.resources is None else self.resources.area


def create_nominal_design(network: Network) -> DesignUnderTest:
    description = "the network, with every parameter at its nominal width"
    return DesignUnderTest(
        description="a float32 network" if network.is_float else description,
        identity="nominal",
        network=network,
        sites=list_nominal_sites(network),
    )
