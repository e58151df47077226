import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hwgen import HwgenError
from hwgen.data.csv_tables import read_table, write_table
from hwgen.faults import Layer, layers_of, parse_faults, write_fault_map
from support.networks import create_imported_network

LAYERS = [Layer("=fc, 1", (2, 3), 6), Layer("conv", (2, 2, 1, 2), 16)]
HEADER = "layer,output,input,fault,bit\n"
CLEAN = HEADER + "1,0,0,SA0,\n1,0,2,SA1,\n1,1,0,code=-7,\n1,1,1,SA1,5\n1,1,1,SA0,0\nconv,1,3,1,15\n"


def read_map(path, text=None):
    if text is not None:
        path.write_bytes(text.encode())
    return parse_faults(path).draw(LAYERS)


def assert_is_clean(fault_map):
    dense, conv = fault_map.layers.values()
    assert dense.stuck_mask.tolist() == [[-1, 0, -1], [-1, -31, 0]]
    assert dense.stuck_value.tolist() == [[-31, 0, 31], [-7, -32, 0]]
    assert conv.stuck_value[1, 1, 0, 1] == conv.stuck_mask.sum() == -32768


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "# " + CLEAN.replace(",15", f",{15:.18e}"),
        CLEAN.replace("\n1,", "\n1.0,").replace(",1,15", f",{1:.18e},15"),
        CLEAN.replace(",", ";").replace("\n", "\r\n"),
        CLEAN.replace(",", "\t").upper(),
        CLEAN.replace(",", " , ").replace("SA", "stuck-at-").replace("-7", "−7"),
        "\ufeffWafer 7, die 3\n\n" + CLEAN.replace("\n", ",,\n,,,,\n# checked\n"),
        CLEAN.replace(",5\n", ",5.0\n").replace(",\n", "\n") + CLEAN,
    ],
)
def test_a_csv_map_reads_the_same_however_it_was_saved(text, tmp_path):
    assert_is_clean(read_map(tmp_path / "map.csv", text))


@pytest.mark.parametrize("name", ["out.csv", "out.npz"])
def test_a_written_map_reads_back(name, tmp_path):
    write_fault_map(tmp_path / name, read_map(tmp_path / "map.csv", CLEAN))
    assert_is_clean(read_map(tmp_path / name))
    with pytest.raises(HwgenError, match="weight_bits"):
        parse_faults(tmp_path / name).draw([Layer("=fc, 1", (2, 3), 8), LAYERS[1]])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("3,0,0,SA0", "no layer '3'"),
        ("1,2,0,SA0", "outputs 0 to 1"),
        ("1,0,-1,SA0", "inputs 0 to 2"),
        ("1,0,1.000,SA0", "an integer"),
        ("1,0,1.2E+03,SA0", "an integer"),
        ("#N/A,0,0,SA0", "no layer '#N/A'"),
        ("1,0,0,SA0,6", "bits 0 to 5"),
        ("1,0,0,code=32", "codes -32 to 31"),
        ("1,0,0,1", "needs a bit"),
        ("1,0,0,flip", "SA0, SA1 or code=N"),
        ("1,0,0,SA0\n1,0,0,SA1", "another value"),
        ("1,0,0,SA0,,9", "6 cells"),
        ('1,0,0,"SA0', "unexpected end"),
    ],
)
def test_a_bad_row_is_named_with_its_line(row, cause, tmp_path):
    with pytest.raises(HwgenError, match=f"line [34]: .*{cause}"):
        read_map(tmp_path / "map.csv", f"Title\n{HEADER}{row}")


def test_an_npz_of_signs_fits_any_width(tmp_path):
    np.savez(tmp_path / "map.npz", **{"1": [[1, 0, -1], [0, 0, 0]], "conv": np.ones((2, 4))})
    dense, conv = read_map(tmp_path / "map.npz").layers.values()
    assert dense.stuck_value[0].tolist() == [31, 0, -31] and (conv.stuck_value == 32767).all()


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"1": np.ones((3, 2))}, "shape"),
        ({"1": np.ones((2, 3), bool)}, "stuck at what"),
        ({"1": np.full((2, 3), 2)}, "-1 to 1"),
        ({"1/stuck_mask": np.ones((2, 3))}, "lacks 1/stuck_value"),
        ({"arr_0": np.ones((2, 3))}, "no layer 'arr_0'"),
        ({"format_version": 2}, "version 2"),
    ],
)
def test_a_bad_npz_is_named(arrays, cause, tmp_path):
    np.savez(tmp_path / "map.npz", **arrays)
    with pytest.raises(HwgenError, match=cause):
        read_map(tmp_path / "map.npz")


@given(st.integers(0, len(CLEAN)), st.integers(0, 5), st.text('019-,;"\n\r\0 eé', max_size=22))
def test_any_edit_is_read_or_refused(tmp_path_factory, index, length, noise):
    path = tmp_path_factory.getbasetemp() / "edited.csv"
    with contextlib.suppress(HwgenError):
        assert read_map(path, CLEAN[:index] + noise + CLEAN[index + length :]).ratio < 1


def test_text_stays_text_in_a_spreadsheet_and_reads_back_unchanged(tmp_path):
    names = ["=1+1", "@SUM(A1)", "#1", "'quoted", 'a,"b"\nc']
    write_table(tmp_path / "t.csv", ["name", "value"], [(name, -1) for name in names])
    assert (tmp_path / "t.csv").read_text().splitlines()[1] == "'=1+1,-1"
    table = read_table(tmp_path / "t.csv", ["name", "value"])
    assert table.columns["name"] == names and table.parse_integers("value").tolist() == [-1] * 5


@pytest.mark.parametrize("name", ["out.csv", "out.npz"])
@pytest.mark.parametrize("spec", ["saf:0.5:targets=all", "cef:0.5:targets=all"])
def test_parameter_faults_read_back(name, spec, tmp_path):
    network = create_imported_network(4)
    fault_map = parse_faults(spec).draw(layers_of(network))
    write_fault_map(tmp_path / name, fault_map)
    loaded = parse_faults(tmp_path / name).draw(layers_of(network)).apply(network)
    for node in fault_map.apply(network).nodes:
        for field in node.get_stored_bits():
            assert np.all(getattr(loaded.by_name[node.name], field) == getattr(node, field))
