"""Reading a campaign's ranking of stored bits, which guides `protect="auto"`."""

import math
from collections import defaultdict
from pathlib import Path

from hwgen.builds.sites import TARGET_FIELDS
from hwgen.data.csv_tables import read_table
from hwgen.errors import HwgenError
from hwgen.hardware.planner.protection import SdcRates
from hwgen.network.model import Model

RANKING_FILE = "harden.csv"


def read_campaign_sdc_rates(campaign_directory: str | Path, model: Model) -> SdcRates:
    path = Path(campaign_directory) / RANKING_FILE
    if not path.is_file():
        raise HwgenError(
            f"campaign={campaign_directory} is not a finished campaign: no {RANKING_FILE}"
        )
    table = read_table(path, ("node", "target", "bits", "sdc1"), ("hang",))
    if not len(table):
        raise HwgenError(f"{path} ranks no bits; run the campaign with more faults")
    sdc_rates: dict[tuple[str, str], float] = defaultdict(float)
    for index, (row, bit_count) in enumerate(
        zip(table.iterate_rows(), table.parse_integers("bits"), strict=True)
    ):
        # The core's own registers belong to no node.
        node = row["node"] if row["node"] in model.network.by_name else None
        if node is None and row["target"] not in ("control", "pipeline", "buffer", "table"):
            table.raise_row_error(
                index, f"the model has no node {row['node']!r}; is this its campaign?"
            )
        try:
            rate = float(row["sdc1"] or 0) + float(row["hang"] or 0)
        except ValueError:
            rate = math.nan
        if not 0 <= rate <= 2:
            table.raise_row_error(index, "sdc1 and hang must be fractions from 0 to 1")
        field = TARGET_FIELDS.get(row["target"], row["target"])
        sdc_rates[node or model.network.nodes[0].name, field] += rate * int(bit_count)
    return dict(sdc_rates)
