import csv
import itertools
import json

import pytest
from click.testing import CliRunner

import hwgen
from hwgen.cli.main import main
from support.networks import create_spiking_mlp, wrap_as_model

MODEL = wrap_as_model(create_spiking_mlp(200, 64, 10))


def test_front_spans_the_rates_and_each_point_builds_as_listed(tmp_path):
    MODEL.save(tmp_path / "model")
    arguments = ["explore", str(tmp_path / "model"), "-o", str(tmp_path / "front"), "--json"]
    points = json.loads(CliRunner().invoke(main, arguments).stdout)["points"]
    keys = ("area", "memory_kbit", "cycles_per_sample", "latency_cycles")
    for point, other in itertools.permutations(points, 2):
        assert any(point[key] < other[key] for key in keys)
    assert points[0]["cycles_per_sample"] > 20 * points[-1]["cycles_per_sample"]
    with (tmp_path / "front" / "designs.csv").open() as file:
        assert [int(row["area"]) for row in csv.DictReader(file)] == [p["area"] for p in points]
    point = points[len(points) // 2]
    built = hwgen.build(MODEL, tmp_path / "design", target_cycles=point["target_cycles"])
    assert (built.luts, built.latency_cycles) == (point["luts"], point["latency_cycles"])


def test_users_table_is_not_overwritten(tmp_path):
    (tmp_path / "designs.csv").write_text("name,cost\n")
    with pytest.raises(hwgen.HwgenError, match="is not a table of designs"):
        hwgen.explore(MODEL, tmp_path)
