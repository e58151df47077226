from importlib import resources

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hwgen import HwgenError
from hwgen.hardware.boards.board import list_board_names, load_board, read_board, write_board
from hwgen.hardware.boards.clocks import find_ecp5_pll_dividers, find_mmcm_dividers


@pytest.fixture
def load_text(tmp_path):
    def load(text):
        (tmp_path / "my board.toml").write_text(text)
        return load_board(tmp_path / "my board.toml")

    return load


def read_board_text(name):
    return (resources.files("hwgen_boards") / f"{name}.toml").read_text()


@pytest.mark.parametrize("name", list_board_names())
def test_a_board_round_trips_through_toml_and_json(name, load_text, tmp_path):
    board = load_board(name.upper())
    windows = "\ufeff" + read_board_text(name).replace("\n", "\r\n")
    assert load_text(windows) == board.model_copy(update={"name": "my board"})
    write_board(tmp_path, board)
    assert read_board(tmp_path) == board


@pytest.mark.parametrize("name", list_board_names())
def test_the_budgets_of_the_dies_add_up(name):
    board = load_board(name)
    for field in ("luts", "ffs", "bram18", "urams", "dsps") if board.slrs else ():
        total = sum(getattr(slr.budget, field) for slr in board.slrs)
        assert total == pytest.approx(getattr(board.budget, field), rel=0.005)


def test_another_part_does_not_inherit_the_pcie_block(load_text):
    assert load_board("alveo-u250").ip["pcie_blk_locn"] == "X0Y1"
    assert load_text('extends = "alveo-u250"\npart = "xcu50-fsvh2104-2-e"').ip == {}


def test_extends_changes_only_what_it_names(load_text):
    board = load_text('extends = "NiteFury"\npins.perst_n.site = "k2"\nbudget.luts = 9')
    assert (board.pins.perst_n.site, board.pins.perst_n.standard) == ("K2", "LVCMOS33")
    assert (board.budget.luts, board.budget.dsps) == (9, 592)


@pytest.mark.parametrize(
    ("base", "generation", "lanes", "bits", "mhz"),
    [
        ("vcu118", 3, 16, 512, 250),
        ("vcu118", 3, 8, 256, 250),
        ("vcu118", 3, 1, 64, 125),
        ("nitefury", 2, 4, 128, 125),
        ("nitefury", 1, 1, 64, 125),
    ],
)
def test_the_link_is_as_wide_as_its_lanes_need(load_text, base, generation, lanes, bits, mhz):
    text = f'extends = "{base}"\ngeneration = {generation}\nlanes = {lanes}\n'
    board = load_text(text + "clock_mhz = 125\ntransceivers = []")
    assert (board.link_bits, board.link_mhz) == (bits, mhz)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "set kind"),
        ("kind = ", "line 1|end of document"),
        ('extends = "../generic"', "extends must be one of"),
        ('extends = "aws-f2"\nclock_mhz = 300', "from 50 to the link's 250"),
        ('extends = "aws-f2"\nclock_mhz = nan', "clock_mhz"),
        ('extends = "aws-f2"\nclock = 200', "clock: Extra inputs"),
        ('extends = "aws-f2"\nbudget.dsps = -1', "negative"),
        ('extends = "ulx3s"\nclock_mhz = 101', "the nearest is 100"),
        ('extends = "ulx3s"\nclock_mhz = 25', "within 2 %"),
        ('extends = "ulx3s"\nbaud = 20_000_000', "lower baud"),
        ('extends = "ulx3s"\ndevice = "85F"', "device"),
        ('extends = "ulx3s"\npackage = "$(reboot)"', "package"),
        ('extends = "vcu118"\npart = "[exit]"', "part"),
        ('extends = "vcu118"\npart = "xcvu9p\\n"', "part"),
        ('extends = "vcu118"\nip.a = "b} ; exit"', "ip.a"),
        ('extends = "aws-f2"\nshell_slr = 3', "slrs has 3 entries"),
        ('extends = "kv260"\nexternal_memory.data_bits = 512', "link's width of 128"),
        ('extends = "nitefury"\nlanes = 2', "each of the 2 lanes"),
        ('extends = "nitefury"\ngeneration = 3', "7-series"),
        ("a = " + "[" * 5000, "recursion"),
        ("#" * 70_000, "at most"),
    ],
    ids=lambda text: text[-24:],
)
def test_a_bad_board_is_rejected_with_its_cause(load_text, text, cause):
    with pytest.raises(HwgenError, match=cause):
        load_text(text)


def test_an_unknown_board_lists_the_known_ones(tmp_path):
    for board in ("ulx3", tmp_path):
        with pytest.raises(HwgenError, match=r"one of alveo-u200.*ulx3s"):
            load_board(board)


@given(name=st.sampled_from(list_board_names()), data=st.data())
def test_a_corrupted_file_loads_or_is_rejected(tmp_path_factory, name, data):
    lines = read_board_text(name).splitlines()
    line = data.draw(st.integers(0, len(lines) - 1))
    values = st.sampled_from(["0", "-1", "1e400", "true", '""', "[]", "{}", "1979-05-27", "[[1]]"])
    lines[line] = lines[line].split("=")[0] + "= " + data.draw(values | st.text(max_size=8))
    path = tmp_path_factory.getbasetemp() / "corrupted.toml"
    path.write_text("\n".join(lines))
    try:
        assert load_board(path).clock_mhz > 0
    except HwgenError as error:
        assert str(error).startswith(str(path))


@pytest.mark.parametrize("clock", [50, 62.5, 100, 112.5, 125])
def test_dividers_keep_each_oscillator_in_its_range(clock):
    for find_dividers, input_mhz, lowest, highest in (
        (find_mmcm_dividers, 250, 800, 1200),
        (find_ecp5_pll_dividers, 25, 400, 800),
    ):
        dividers = find_dividers(input_mhz, clock)
        oscillator = input_mhz * dividers.multiply / dividers.divide
        assert lowest <= oscillator <= highest
        assert oscillator / dividers.output == pytest.approx(clock)
