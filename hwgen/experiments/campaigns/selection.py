"""The options that select a campaign's faults, checked before any slow work."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hwgen.data.csv_tables import CsvTable
from hwgen.errors import HwgenError
from hwgen.experiments.campaigns.designs import DesignUnderTest
from hwgen.experiments.campaigns.fault_lists import read_fault_table, resolve_fault_list
from hwgen.experiments.campaigns.faults import BIT_KINDS, KINDS, NEURON_KINDS, PERMANENT
from hwgen.experiments.campaigns.names import normalize_name, parse_kind, parse_target, split_names
from hwgen.experiments.campaigns.sampling import MIN_FAULTS_PER_BIT, FaultList, draw_faults
from hwgen.experiments.campaigns.sites import OVERHEAD_TARGETS, STATE_TARGETS, TARGETS
from hwgen_common.formats.versioning import Document

DEFAULT_MARGIN = 0.01
_HARDWARE_TARGETS = ("mask", "shift", *OVERHEAD_TARGETS, *STATE_TARGETS)


@dataclass(frozen=True, kw_only=True)
class FaultSelection:
    """`targets=None` selects all that the design has, and `margin=0` selects every fault."""

    targets: tuple[str, ...] | None
    kinds: tuple[str, ...]
    margin: float
    confidence: float
    step: int | None
    seed: int
    fault_list: Path | None
    min_faults_per_bit: int = MIN_FAULTS_PER_BIT

    @cached_property
    def table(self) -> CsvTable | None:
        return None if self.fault_list is None else read_fault_table(self.fault_list)

    @property
    def names_state(self) -> bool:
        """Whether a target that exists only in RTL is named explicitly."""
        return not self._named_targets.isdisjoint(STATE_TARGETS)

    @property
    def allows_state(self) -> bool:
        """Whether upsets in RTL are among the faults, if the design has RTL."""
        if self.fault_list is not None:
            return self.names_state
        is_selected = self.targets is None or self.names_state or "membrane" in self.targets
        return is_selected and "flip" in self.kinds and self.step is None

    def applies_to(self, design: DesignUnderTest) -> bool:
        """Whether `design` has every target or listed fault that was named, or else any bits."""
        if self.table is None and self.targets is None:
            return any(site.target != "spike" for site in design.sites)
        try:
            if self.table is None:
                self.check_targets([site.target for site in design.sites])
            else:
                self.list_faults(design)
        except HwgenError:
            return False
        return True

    @property
    def names_hardware(self) -> bool:
        """Whether a target that only a build has is named explicitly."""
        return any(name.endswith(_HARDWARE_TARGETS) for name in self._named_targets)

    @property
    def _named_targets(self) -> set[str]:
        names = set(self.table.columns["target"]) if self.table else self.targets or ()
        return {normalize_name(name).removesuffix("s") for name in names}

    def check_targets(self, available: Collection[str]) -> None:
        if missing := [target for target in self.targets or () if target not in available]:
            raise HwgenError(f"this design has no {missing[0]}; it has {', '.join(available)}")

    def list_faults(self, design: DesignUnderTest) -> FaultList:
        steps = design.network.steps
        if self.table is not None:
            return resolve_fault_list(self.table, design.sites, steps, design.cycle_count)
        available = dict.fromkeys(site.target for site in design.sites)
        self.check_targets(available)
        if self.step is not None and not 0 <= self.step < steps:
            raise HwgenError(f"step must be 0 to {steps - 1}, not {self.step}")
        # Hardware does not store a spike, so by default only the neuron kinds strike one.
        if design.plan is not None and not set(self.kinds) & set(NEURON_KINDS):
            available.pop("spike", None)
        return draw_faults(
            design.sites,
            self.targets or available,
            self.kinds,
            margin=self.margin,
            confidence=self.confidence,
            step=PERMANENT if self.step is None else self.step,
            seed=self.seed,
            min_faults_per_bit=self.min_faults_per_bit,
            cycle_count=design.cycle_count,
        )

    def get_journal_settings(self) -> Document:
        """The options behind the fault list, so that a refusal can name the one that differs."""
        if self.fault_list is not None:
            return {}
        return {
            "targets": ",".join(self.targets or ["all"]),
            "kind": ",".join(self.kinds),
            "margin": self.margin,
            "confidence": self.confidence,
            "step": self.step,
            "seed": self.seed,
        }


def parse_selection(
    *,
    targets: str | Collection[str] | None,
    kind: str | Collection[str] | None,
    margin: float | None,
    confidence: float,
    exhaustive: bool,
    step: int | None,
    seed: int,
    fault_list: str | Path | None,
) -> FaultSelection:
    sampling = {"targets": targets, "kind": kind, "margin": margin, "step": step}
    for name, value in (sampling | {"exhaustive": exhaustive or None}).items():
        if fault_list is not None and value is not None:
            raise HwgenError(f"fault_list names each fault, so it excludes {name}={value}")
    if exhaustive and margin is not None:
        raise HwgenError(f"exhaustive selects every fault, so it excludes margin={margin}")
    if margin is not None and not 0 < margin < 1:
        raise HwgenError(f"margin must be a fraction between 0 and 1, such as 0.01, not {margin}")
    if not 0.5 <= confidence <= 0.999999:
        raise HwgenError(f"confidence must be a fraction from 0.5 to 0.999999, not {confidence}")
    if seed < 0:
        raise HwgenError(f"seed must be 0 or more, not {seed}")
    if fault_list is not None and not Path(fault_list).is_file():
        raise HwgenError(f"{fault_list}: no such fault list")
    target_names = None
    if targets is not None and targets != "all":
        target_names = set(map(parse_target, split_names(targets)))
    kind_names = set(BIT_KINDS)
    if kind is not None and kind != "all":
        kind_names = set(map(parse_kind, split_names(kind)))
    if set(STATE_TARGETS) & (target_names or set()) and (
        step is not None or "flip" not in kind_names
    ):
        raise HwgenError(
            f"the targets {', '.join(STATE_TARGETS)} take kind=flip at random cycles, and no step"
        )
    return FaultSelection(
        targets=None if target_names is None else tuple(t for t in TARGETS if t in target_names),
        kinds=tuple(name for name in KINDS if name in kind_names),
        margin=0 if exhaustive else margin or DEFAULT_MARGIN,
        confidence=confidence,
        step=step,
        seed=seed,
        fault_list=None if fault_list is None else Path(fault_list),
    )
