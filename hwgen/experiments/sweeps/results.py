"""A sweep's tables."""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path

from scipy.special import stdtrit

from hwgen.data.csv_tables import write_table
from hwgen_common.formats.versioning import Document

TABLE_FILE, RUNS_FILE, PLOT_FILE = OUTPUT_FILES = ("sweep.csv", "runs.csv", "sweep.svg")

Row = Document


@dataclass(frozen=True)
class SweepCell:
    """One combination of options with each seed's result, scored on `unseen_faults` if set."""

    options: Row
    results: list[Document]
    unseen_faults: str | None = None

    @property
    def metric(self) -> str:
        return "rmse" if "rmse" in self.results[0] else "accuracy"

    def list_runs(self) -> list[Row]:
        runs = []
        for result in self.results:
            run = {name: value for name, value in result.items() if name != "unseen"}
            run.setdefault("recipe", 1)
            if self.unseen_faults is not None:
                unseen = result["unseen"][self.unseen_faults]
                run |= {
                    "unseen_faults": self.unseen_faults,
                    "unseen_ratio": unseen["ratio"],
                    f"unseen_{self.metric}": unseen["stored"],
                    f"calibrated_{self.metric}": unseen["calibrated"],
                }
            runs.append(self.options | run)
        return runs

    def summarize_runs(self) -> Row:
        runs, metric = self.list_runs(), self.metric

        def compute_mean(name: str) -> float | None:
            return None if runs[0][name] is None else statistics.fmean(run[name] for run in runs)

        def summarize_metric(prefix: str) -> Row:
            interval = compute_interval([run[prefix + metric] for run in runs])
            return {prefix + metric: compute_mean(prefix + metric), f"{prefix}interval": interval}

        row = self.options | {"fault_ratio": compute_mean("fault_ratio"), "seeds": len(runs)}
        row |= summarize_metric("") | {f"validation_{metric}": compute_mean(f"validation_{metric}")}
        row["recipe"] = runs[0]["recipe"]
        if self.unseen_faults is not None:
            row |= {
                "unseen_faults": self.unseen_faults,
                "unseen_ratio": compute_mean("unseen_ratio"),
            }
            row |= summarize_metric("unseen_") | summarize_metric("calibrated_")
        return row


def compute_interval(values: list[float]) -> float | None:
    """Half the width of the mean's 95 % interval, by Student's t. One value gives None."""
    if len(values) < 2:
        return None
    standard_error = statistics.stdev(values) / math.sqrt(len(values))
    return float(stdtrit(len(values) - 1, 0.975) * standard_error)


def write_tables(output_directory: Path, cells: list[SweepCell]) -> list[Row]:
    """Write both tables, and return the rows of TABLE_FILE."""
    rows = [cell.summarize_runs() for cell in cells]
    runs = [run for cell in cells for run in cell.list_runs()]
    for name, table in ((TABLE_FILE, rows), (RUNS_FILE, runs)):
        header = list(dict.fromkeys(column for row in table for column in row))
        write_table(output_directory / name, header, (list(map(row.get, header)) for row in table))
    return rows
