"""`hwgen.sweep`: training every combination of some options, with several seeds each."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from hwgen.data import Dataset, DataSource, load_dataset
from hwgen.errors import HwgenError
from hwgen.experiments.executor import Journal, check_workers, open_journal, run_tasks
from hwgen.experiments.sweeps.keys import (
    compute_run_key,
    compute_version1_run_key,
    hash_dataset,
    hash_faults,
)
from hwgen.experiments.sweeps.plot import write_plot
from hwgen.experiments.sweeps.results import (
    OUTPUT_FILES,
    PLOT_FILE,
    TABLE_FILE,
    Row,
    SweepCell,
    write_tables,
)
from hwgen.experiments.sweeps.runs import MODELS_DIRECTORY, DatasetKey, SweepRun, execute_run
from hwgen.faults import parse_faults
from hwgen.network.evaluation import describe_data
from hwgen.progress import progress
from hwgen.training.options import TrainOptions
from hwgen.training.plan import make_plan

MAX_RUNS = 100_000
DEFAULT_UNSEEN_MAPS = 5
MAX_UNSEEN_MAPS = 1000


@dataclass(frozen=True)
class Sweep:
    """A row has a combination's options, its mean `accuracy`, and that mean's 95 % `interval`."""

    rows: list[Row]
    varied: list[str]  # the options that have more than one value
    trained: int  # the runs that the output directory did not already hold
    table: Path
    plot: Path


def sweep(
    out: str | Path,
    *,
    seeds: int = 3,
    seed: int = 0,
    unseen_maps: int | None = None,
    unseen_faults: str | Sequence[str] | None = None,
    jobs: int | None = None,
    cluster: str | None = None,
    **options: object,
) -> Sweep:
    """Train with `seeds` seeds from `seed` upwards, and write tables and a plot to `out`.

    `options` are those of `train`, each one value or a list. With `unseen_maps` or
    `unseen_faults`, each model is also scored on new fault maps, as stored and calibrated. Runs
    that `out` already holds are not repeated, so a sweep can be resumed or extended.
    """
    output_directory = Path(out)
    check_workers(jobs, cluster)
    if unseen_maps is not None and not 1 <= unseen_maps <= MAX_UNSEEN_MAPS:
        raise HwgenError(f"unseen_maps must be 1 to {MAX_UNSEEN_MAPS}, not {unseen_maps}")
    explicit = {name: value for name, value in options.items() if value is not None}
    axes = {
        n: _list_values(n, v) for n, v in ({"data": "sample", "faults": "none"} | explicit).items()
    }
    if not 1 <= (count := seeds * math.prod(map(len, axes.values()))) <= MAX_RUNS:
        raise HwgenError(f"a sweep has 1 to {MAX_RUNS:,} runs, and these options give {count:,}")
    sources = {describe_data(source): source for source in axes["data"]}
    if len(sources) < len(axes["data"]):
        raise HwgenError("two values of data have the same name; give each data set once")
    unseen_specs = [] if unseen_faults is None else _list_values("unseen_faults", unseen_faults)
    inputs = [*axes["data"], *axes["faults"], *axes.get("model", ()), *unseen_specs]
    axes |= {"data": list(sources), "faults": [str(parse_faults(f)) for f in axes["faults"]]}
    grid = []
    for values in itertools.product(*axes.values()):
        combination = dict(zip(axes, values, strict=True))
        data, faults = combination.pop("data"), combination.pop("faults")
        scored = _select_unseen_faults(faults, unseen_specs) if unseen_specs or unseen_maps else ()
        grid.append(
            [
                SweepRun(
                    data=data,
                    faults=faults,
                    options=TrainOptions.check(**combination, seed=seed + number),
                    unseen_faults=scored,
                    unseen_maps=unseen_maps or DEFAULT_UNSEEN_MAPS,
                )
                for number in range(seeds)
            ]
        )
    datasets = _load_datasets(sources, [runs[0] for runs in grid])
    settings = {"command": "sweep"}
    with open_journal(output_directory, settings, outputs=OUTPUT_FILES, inputs=inputs) as journal:
        # A cluster's workers may have no access to the output directory.
        models_directory = None if cluster else output_directory.absolute() / MODELS_DIRECTORY
        cell_tasks = _create_tasks(grid, datasets, journal, models_directory)
        tasks = {key: run for cell in cell_tasks for key, run in cell.items()}
        untrained = {key for key in tasks.keys() - journal.results if tasks[key].trained is None}
        for cell in progress(cell_tasks, "checking"):
            if not untrained.isdisjoint(cell):
                run = next(iter(cell.values()))
                make_plan(datasets[run.dataset_key], run.faults, run.options)
        results = run_tasks(
            execute_run, tasks, journal, shared=datasets, jobs=jobs, cluster=cluster, label="sweep"
        )
        cells = []
        for keys in dict.fromkeys(map(tuple, cell_tasks)):  # two spellings may name one combination
            run, cell_results = tasks[keys[0]], [results[key] for key in keys]
            resolved = {
                "data": run.data,
                "faults": run.faults,
                **run.options.model_dump(mode="json"),
            }
            shown = {name: resolved[name] for name in axes}
            cells += [SweepCell(shown, cell_results, spec) for spec in run.unseen_faults or [None]]
        varied = [name for name in axes if len({str(cell.options[name]) for cell in cells}) > 1]
        varied += ["unseen_faults"] * any(len(runs[0].unseen_faults) > 1 for runs in grid)
        rows = write_tables(output_directory, cells)
        write_plot(output_directory / PLOT_FILE, rows, varied)
    paths = output_directory / TABLE_FILE, output_directory / PLOT_FILE
    return Sweep(rows, varied, len(untrained), *paths)


def _list_values(name: str, value: object) -> list:
    values = list(value) if isinstance(value, list | tuple | range | np.ndarray) else [value]
    if not values:
        raise HwgenError(f"{name} needs at least one value")
    is_arrays = isinstance(value, tuple) and not isinstance(value[0], str | Path | Dataset)
    return [value] if name == "data" and is_arrays else values


def _select_unseen_faults(faults: str, unseen_faults: list[str]) -> tuple[str, ...]:
    """By default, the faults that the model is trained for; of a range, its ends and middle."""
    spec = parse_faults(faults)
    if not unseen_faults and spec.path:
        raise HwgenError(f"faults={faults} is one map, so unseen maps need unseen_faults")
    specs = []
    for unseen in map(parse_faults, unseen_faults) if unseen_faults else [spec]:
        ratios = sorted({*unseen.ratio_range, *unseen.ratios}) if unseen.ratio_range else []
        specs += [unseen.with_ratio(ratio) for ratio in ratios] or [unseen]
    return tuple(dict.fromkeys(map(str, specs)))


def _load_datasets(
    sources: Mapping[str, DataSource], runs: list[SweepRun]
) -> dict[DatasetKey, Dataset]:
    datasets: dict[DatasetKey, Dataset] = {}
    static: dict[tuple[str, str | None], Dataset] = {}  # those that no step count changes
    for run in runs:
        if run.dataset_key not in datasets:
            steps, task = run.options.steps, run.options.task
            dataset = static.get((run.data, task))
            dataset = dataset or load_dataset(sources[run.data], frames=steps, task=task)
            datasets[run.dataset_key] = dataset
            if not dataset.temporal:
                static[run.data, task] = dataset
    return datasets


def _create_tasks(
    grid: list[list[SweepRun]],
    datasets: Mapping[DatasetKey, Dataset],
    journal: Journal,
    models_directory: Path | None,
) -> list[dict[str, SweepRun]]:
    """Each combination's runs by task key: the run's key, and then what else it is scored on."""
    hashes = {key: hash_dataset(dataset) for key, dataset in datasets.items()}
    trained = {key.split()[0]: result for key, result in journal.results.items()}
    cells = []
    for runs in grid:
        identities = [(hashes[run.dataset_key], run.faults, run.options) for run in runs]
        # Version 1 had other recipes, so its runs count only where they complete a combination.
        keys = [compute_version1_run_key(*identity) for identity in identities]
        if not trained.keys() >= set(keys):
            keys = [compute_run_key(*identity) for identity in identities]
        cell = {}
        for key, run in zip(keys, runs, strict=True):
            path = models_directory and models_directory / f"{key}.safetensors"
            is_reusable = not run.unseen_faults or (path is not None and path.is_file())
            scoring = f" on {run.unseen_maps} maps of {hash_faults(run.unseen_faults)}"
            cell[key + scoring * bool(run.unseen_faults)] = replace(
                run, model_path=path, trained=trained.get(key) if is_reusable else None
            )
        cells.append(cell)
    return cells
