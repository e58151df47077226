"""`hwgen.campaign`."""

import math
import tempfile
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from hwgen.builds.sites import read_plan
from hwgen.data import DataSource
from hwgen.data.dataset import LabelledSamples
from hwgen.errors import HwgenError
from hwgen.experiments.campaigns import report, tables
from hwgen.experiments.campaigns.designs import DesignUnderTest, create_nominal_design
from hwgen.experiments.campaigns.fingerprints import hash_arrays, hash_model
from hwgen.experiments.campaigns.hardware_designs import (
    add_state_sites,
    create_plan_design,
    plan_default_build,
    write_rtl,
)
from hwgen.experiments.campaigns.measurement import Measurement
from hwgen.experiments.campaigns.model_under_test import ModelUnderTest, remove_output_relu
from hwgen.experiments.campaigns.replay import replay_faults
from hwgen.experiments.campaigns.results import CampaignResults, DesignResult
from hwgen.experiments.campaigns.selection import FaultSelection, parse_selection
from hwgen.experiments.campaigns.statistics import MIN_RANKED_FAULTS, RATE_NAMES
from hwgen.experiments.campaigns.version1 import holds_version1_campaign
from hwgen.experiments.executor import check_workers, open_journal
from hwgen.hardware.planner.search import DoesNotFit
from hwgen.network.evaluation import compute_scores, load_test_data
from hwgen.network.model import Model
from hwgen_common.formats.manifest import get_model_path, read_manifest
from hwgen_common.tools import find_tool
from hwgen_host.pipeline.metrics import compute_metrics

DEFAULT_FIT_PER_MBIT = 20.0
_MAX_HARDEN_ROWS = 5


@dataclass(frozen=True, kw_only=True)
class DesignRates:
    """`masked`, `sdc`, `sdc1` and `hang` are fractions of (fault, sample) pairs that add up to 1.

    `detected` and `corrected` are fractions of the faults. All are weighted to represent the
    `population` of faults in the `bits` that were struck. `area` and `bram18` are estimates.
    """

    protection: str
    bits: int
    population: int
    masked: float
    sdc: float
    sdc1: float
    hang: float
    detected: float
    corrected: float
    intervals: dict[str, tuple[float, float]]
    fit: float | None
    silent_fit: float | None
    mtbf_hours: float | None
    area: int | None
    bram18: int | None


@dataclass(frozen=True, kw_only=True)
class Campaign(DesignRates):
    """A regression model has `rmse` and `tolerance` in place of `accuracy`."""

    design: str
    faults: int
    samples: int
    seconds: float
    confidence: float
    fit_per_mbit: float
    arithmetic: str
    unprotected: DesignRates | None
    harden: list[dict[str, str | int | float]]
    report: Path
    accuracy: float | None = None
    faulty_accuracy: float | None = None
    rmse: float | None = None
    faulty_rmse: float | None = None
    tolerance: float | None = None
    rtl_faults: int | None = None
    rtl_faults_with_effect: int | None = None
    rtl_faults_reported: int | None = None
    rtl_mismatches: int | None = None


def campaign(
    model: Model | str | Path,
    out: str | Path,
    *,
    data: DataSource | None = None,
    samples: int | None = None,
    targets: str | Collection[str] | None = None,
    kind: str | Collection[str] | None = None,
    margin: float | None = None,
    confidence: float = 0.99,
    exhaustive: bool = False,
    step: int | None = None,
    fault_list: str | Path | None = None,
    seed: int = 0,
    fit_per_mbit: float = DEFAULT_FIT_PER_MBIT,
    tolerance: float | None = None,
    rtl: int = 0,
    float32: str | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    jobs: int | None = None,
    cluster: str | None = None,
) -> Campaign:
    """Inject one fault at a time, run the test samples, and write the results to `out`.

    `model` is a build directory, or a model whose default build is struck. `rtl` replays that many
    of the faults in Verilator, and raises at the first difference. With `float32`, "spiking" or
    "twin", `model` is a layer list, which is first trained in float32 for `epochs`. The same call
    resumes a killed run.
    """
    start_time, output_directory = time.perf_counter(), Path(out)
    selection = parse_selection(
        targets=targets,
        kind=kind,
        margin=margin,
        confidence=confidence,
        exhaustive=exhaustive,
        step=step,
        seed=seed,
        fault_list=fault_list,
    )
    check_workers(jobs, cluster)
    _check_options(float32, steps, epochs, rtl, fit_per_mbit, tolerance, samples)
    inputs, build_directory = (model, data, fault_list), None
    if is_version1 := holds_version1_campaign(output_directory):
        selection = replace(selection, min_faults_per_bit=0)
    if float32 is not None:
        from hwgen.experiments.campaigns.float_models import train_float_model  # imports torch

        model, data = train_float_model(
            model, output_directory, data, selection, form=float32, steps=steps, epochs=epochs
        )
    elif not isinstance(model, Model) and Path(model).is_dir():
        build_directory = Path(model)
        model = get_model_path(build_directory, read_manifest(build_directory))
    model = Model.load(model)
    if model.network.is_float:
        if rtl:
            raise HwgenError(f"rtl={rtl} needs hardware, and a float32 network has none")
        model = replace(model, network=remove_output_relu(model.network))
    test_set = load_test_data(model, data, samples=samples, stratify=not is_version1)
    under_test = ModelUnderTest(
        model.network, model.pipeline, _select_tolerance(model, test_set, tolerance)
    )
    with tempfile.TemporaryDirectory(prefix="hwgen-campaign-") as temporary_directory:
        work_directory = Path(temporary_directory)
        if is_version1 and build_directory is None:
            design = create_nominal_design(model.network)
        else:
            design = _select_design(model, build_directory, selection, work_directory)
        faults = selection.list_faults(design)
        if rtl or design.state:
            find_tool("verilator")
        settings = {
            **selection.get_journal_settings(),
            "samples": len(test_set[1]),
            "model": hash_model(under_test),
            "data": hash_arrays(*test_set),
            "design": None if is_version1 and design.plan is None else design.identity,
            "tolerance": under_test.tolerance,
            "fault list": hash_arrays(faults.faults),
        }
        outputs = tables.OUTPUT_FILES
        with open_journal(output_directory, settings, outputs=outputs, inputs=inputs) as journal:
            shipped, unprotected, raw_outcomes = Measurement(
                model=under_test,
                test_set=test_set,
                selection=selection,
                fit_per_mbit=fit_per_mbit,
                journal=journal,
                work_directory=work_directory,
                jobs=jobs,
                cluster=cluster,
            ).measure_design(design, faults)
            results = CampaignResults(
                model=under_test,
                selection=selection,
                sample_count=len(test_set[1]),
                fit_per_mbit=fit_per_mbit,
                shipped=shipped,
                unprotected=unprotected,
            )
            tables.write_tables(output_directory, results)
            if rtl:
                summary = replay_faults(
                    model,
                    design,
                    faults.faults,
                    raw_outcomes,
                    test_set[0],
                    work_directory,
                    rtl,
                    seed,
                )
                results = replace(results, replay=summary)
            report.write_report(output_directory / tables.REPORT_FILE, results)
    return _summarize_campaign(results, output_directory, time.perf_counter() - start_time)


def _check_options(
    float32: str | None,
    steps: int | None,
    epochs: int | None,
    rtl: int,
    fit_per_mbit: float,
    tolerance: float | None,
    samples: int | None,
) -> None:
    if float32 is None and (steps is not None or epochs is not None):
        raise HwgenError(f"{steps=} and {epochs=} train a float32 network; a transient takes step")
    if rtl < 0:
        raise HwgenError(f"rtl is a number of faults, and must be 0 or more, not {rtl}")
    if rtl and float32 is not None:
        raise HwgenError(f"rtl={rtl} needs hardware, and a float32 network has none")
    if not 0 < fit_per_mbit < math.inf:
        raise HwgenError(f"fit_per_mbit must be above 0, not {fit_per_mbit}")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise HwgenError(f"tolerance must be 0 or more, not {tolerance}")
    if samples is not None and samples < 1:
        raise HwgenError(f"samples must be at least 1, not {samples}")


def _select_tolerance(
    model: Model, test_set: LabelledSamples, tolerance: float | None
) -> float | None:
    """By default a prediction is wrong once a fault moves it by more than the model's own RMSE."""
    decoder = model.pipeline.decoder
    if not decoder.is_regression and tolerance is not None:
        raise HwgenError(f"tolerance={tolerance} is for regression, and this model classifies")
    if not decoder.is_regression or tolerance is not None:
        return tolerance
    rmse = compute_metrics(decoder, compute_scores(model, test_set[0]), test_set[1]).rmse
    return float(f"{rmse:.4g}")  # a resumed run must compute the same value


def _select_design(
    model: Model, build_directory: Path | None, selection: FaultSelection, work_directory: Path
) -> DesignUnderTest:
    if build_directory is not None:
        plan, resources = read_plan(build_directory), read_manifest(build_directory).resources
        design = create_plan_design(plan, f"the build {build_directory}")
        # A streaming plan's network has one step, and the campaign runs whole samples.
        design = replace(
            design, network=model.network, build_directory=build_directory, resources=resources
        )
        return add_state_sites(design) if selection.allows_state else design
    if model.network.is_float:
        return create_nominal_design(model.network)
    try:
        plan = plan_default_build(model)
    except DoesNotFit:
        if selection.names_hardware:
            raise
        return create_nominal_design(model.network)
    design = create_plan_design(plan, "the model's default build")
    if selection.names_state:
        directory = write_rtl(work_directory / "default", model, plan)
        return add_state_sites(replace(design, build_directory=directory))
    # The default build folds constants into its logic, and narrows the other parameters.
    if selection.names_hardware or selection.applies_to(design):
        return design
    return create_nominal_design(model.network)


def _summarize_design(result: DesignResult) -> DesignRates:
    total, design, failures = result.statistics.total, result.design, result.failure_rates
    rates = {name: getattr(total, name) for name in RATE_NAMES}
    if failures:
        rates["fit"] = failures.fit
    return DesignRates(
        protection=design.protection,
        bits=result.statistics.bit_count,
        population=round(total.population),
        **{name: rates[name].value for name in RATE_NAMES},
        detected=total.detected,
        corrected=total.corrected,
        intervals={name: (rate.low, rate.high) for name, rate in rates.items()},
        fit=failures.fit.value if failures else None,
        silent_fit=failures.silent_fit if failures else None,
        mtbf_hours=failures.mtbf_hours if failures else None,
        area=design.area,
        bram18=design.resources.bram18 if design.resources else None,
    )


def _summarize_campaign(results: CampaignResults, directory: Path, seconds: float) -> Campaign:
    shipped, unprotected, replay = results.shipped, results.unprotected, results.replay
    statistics = shipped.statistics
    groups = unprotected.statistics.group_by("layer", "target")
    ranked = [g for g in groups if g.critical and g.fault_count >= MIN_RANKED_FAULTS]
    details: dict = {
        results.metric_name: results.convert_metric(statistics.metric),
        f"faulty_{results.metric_name}": results.convert_metric(statistics.total.metric),
    }
    if replay:
        details |= {
            "rtl_faults": replay.fault_count,
            "rtl_faults_with_effect": replay.with_effect,
            "rtl_faults_reported": replay.reported,
            "rtl_mismatches": 0,  # a mismatch raises
        }
    return Campaign(
        **vars(_summarize_design(shipped)),
        **details,
        design=shipped.design.description,
        faults=statistics.total.fault_count,
        samples=results.sample_count,
        seconds=seconds,
        confidence=statistics.confidence,
        fit_per_mbit=results.fit_per_mbit,
        arithmetic="float32" if results.model.network.is_float else "integer",
        tolerance=results.model.tolerance,
        unprotected=None if unprotected is shipped else _summarize_design(unprotected),
        harden=[
            {**group.key, "sdc1": group.sdc1.value, "hang": group.hang.value}
            for group in sorted(ranked, key=lambda group: -group.critical)[:_MAX_HARDEN_ROWS]
        ],
        report=directory / tables.REPORT_FILE,
    )
