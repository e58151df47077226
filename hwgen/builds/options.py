"""The options that decide a design, checked before any slow work."""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, get_args

from hwgen.builds.contents import check_buildable
from hwgen.builds.hardening import read_campaign_sdc_rates
from hwgen.errors import HwgenError
from hwgen.hardware.boards.board import Board
from hwgen.hardware.planner.memory_planning import MemoryOptions
from hwgen.hardware.planner.on_chip_search import plan_on_chip_pipeline
from hwgen.hardware.planner.plan import Plan
from hwgen.hardware.planner.planning import plan_model
from hwgen.network.model import Model
from hwgen_common.formats.manifest import FaultMasks
from hwgen_common.formats.memory_records import Protection, WeightStorage

PipelineLocation = Literal["host", "on-chip"]


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    """`hwgen.build` documents each field."""

    fault_masks: FaultMasks = "rom"
    protect: Protection = "detect"
    campaign: str | Path | None = None
    weights: WeightStorage = "auto"
    target_cycles: float | None = None
    target_latency: float | None = None
    density: float | None = None
    pipeline: PipelineLocation = "host"
    streaming: bool = False

    def __post_init__(self) -> None:
        check_choice("fault_masks", self.fault_masks, FaultMasks)
        check_choice("protect", self.protect, Protection)
        check_choice("weights", self.weights, WeightStorage)
        if self.campaign is not None and self.protect != "auto":
            raise HwgenError(f"campaign guides only protect='auto', not protect={self.protect!r}")
        check_choice("pipeline", self.pipeline, PipelineLocation)
        for name in ("target_cycles", "target_latency"):
            if (cycles := getattr(self, name)) is not None and not 1 <= cycles < math.inf:
                raise HwgenError(f"{name}={cycles} must be 1 or more")
        if self.density is not None and not 0 <= self.density <= 1:
            raise HwgenError(f"density={self.density} must be 0 to 1")

    def adapt_model(self, model: Model) -> Model:
        """`model` as the core runs it."""
        return replace(model, network=model.network.as_streaming()) if self.streaming else model

    def create_plan(self, model: Model, board: Board) -> Plan:
        if model.network.is_float:
            raise HwgenError("model is a float32 network, and hardware needs an integer one")
        check_buildable(model, self.fault_masks)
        sdc_rates = None if self.campaign is None else read_campaign_sdc_rates(self.campaign, model)
        plan_engines = partial(
            plan_model,
            self.adapt_model(model),
            board,
            self.fault_masks,
            self.target_cycles,
            self.density,
            memory=MemoryOptions(self.protect, self.weights, sdc_rates),
        )
        if self.pipeline == "host":
            return plan_engines(self.target_latency)
        return plan_on_chip_pipeline(
            plan_engines, model.pipeline.on_chip, board, self.target_cycles, self.target_latency
        )


def check_choice(name: str, value: object, choices: object) -> None:
    if value not in get_args(choices):
        raise HwgenError(f"{name}={value!r} must be one of {', '.join(get_args(choices))}")
