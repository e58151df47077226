import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import uniform_filter

from hwgen import HwgenError
from hwgen.faults import FaultMap, Layer, layers_of, parse_faults
from hwgen.faults.spec import _draw_positions
from hwgen.network.graph import Network
from hwgen.network.nodes import INPUT, Synapse
from hwgen.network.ranges import TensorType
from support.networks import create_spiking_mlp

LAYERS = [Layer("fc", (200, 300), 6), Layer("conv", (8, 5, 3, 3), 8), Layer("out", (10, 10), 6)]


def draw_faults(text, seed=0):
    return parse_faults(text).draw(LAYERS, seed).layers


def measure_ratios(text):
    return [faults.faulty.mean() for faults in draw_faults(text).values()]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("none", [0, 0, 0]),
        (" SAF : 30% ", [0.3, 0.3, 0.3]),
        ("cef:1:cluster=64", [1, 1, 1]),
        ("rwf:0.5/0/0.1", [0.5, 0, 0.1]),
        ("saf:0.2:layers=1+OUT", [0.2, 0, 0.2]),
        ("saf:0.1/0.4,layers=3+2,cluster=4", [0, 0.4, 0.1]),
    ],
)
def test_each_layer_gets_exactly_its_ratio(text, expected):
    assert measure_ratios(text) == expected


@pytest.mark.parametrize(
    ("option", "sa0_fraction"), [("", 1.75 / 10.79), (":sa=3/1", 0.75), (":sa=0/1", 0)]
)
def test_stuck_weights_are_at_full_scale_in_the_specified_proportion(option, sa0_fraction):
    faults = draw_faults(f"saf:0.5{option}")["fc"]
    values = faults.stuck_value[faults.faulty]
    assert set(np.abs(values)) == {31} and set(faults.stuck_mask[faults.faulty]) == {-1}
    assert np.mean(values < 0) == pytest.approx(sa0_fraction, abs=0.01)


def test_connectivity_errors_are_uniform():
    values = draw_faults("cef:1")["fc"].stuck_value / 31
    assert (values.mean(), values.var()) == pytest.approx((0, 1 / 3), abs=0.01)


def test_a_seed_fixes_the_map_and_a_higher_ratio_adds_to_it():
    low, high = draw_faults("saf:0.2", 5)["fc"], draw_faults("saf:0.6:seed=5", 9)["fc"]
    np.testing.assert_array_equal(high.stuck_value[low.faulty], low.stuck_value[low.faulty])
    assert (draw_faults("saf:0.2", 6)["fc"].faulty != low.faulty).any()


@pytest.mark.parametrize(("option", "low", "high"), [("", 0.08, 0.12), (":cluster=8", 0.7, 1)])
def test_clustered_faults_have_faulty_neighbours(option, low, high):
    faulty = draw_faults(f"saf:0.1{option}")["fc"].faulty
    for axis in (0, 1):
        assert low < np.roll(faulty, 1, axis)[faulty].mean() < high


@pytest.mark.parametrize(("shape", "cluster"), [((40, 30), 4), ((9, 64), 7), ((1, 12), 64)])
def test_clusters_are_those_of_scipys_filter(shape, cluster):
    """Stored sweeps and campaigns name their maps by specification and seed."""
    window = [min(cluster, (side + 1) // 2) for side in shape]
    field = np.random.default_rng(1).random(shape)
    field = uniform_filter(uniform_filter(field, window, mode="wrap"), window, mode="wrap").ravel()
    faulty = _draw_positions(shape, field.size // 3, cluster, np.random.default_rng(1))
    assert field[faulty].max() < field[~faulty].min()


@pytest.fixture
def network():
    node = Synapse(name="fc", source=INPUT, weights=np.full((200, 300), 5), weight_bits=8)
    return Network(input=TensorType((300,), 0, 1), steps=1, nodes=(node,), output="fc")


def test_the_hardware_gets_one_frozen_read_of_random_weight_faults(network):
    fault_map = parse_faults("rwf:0.4:sigma=0.2").draw(layers_of(network))
    noisy = fault_map.layers["fc"].noisy
    first, again, second = (fault_map.apply(network, read=n).synapses[0] for n in (0, 0, 1))
    noise = (first.read_weights - 5) / 127
    assert (first.weights == 5).all() and not noise[~noisy].any()
    assert (noise[noisy].mean(), noise[noisy].std()) == pytest.approx((0, 0.2), abs=0.005)
    np.testing.assert_array_equal(first.stuck_mask != 0, noisy)
    np.testing.assert_array_equal(first.read_weights, again.read_weights)
    assert np.mean(first.read_weights[noisy] != second.read_weights[noisy]) > 0.95


def test_a_map_replaces_the_one_before_and_must_fit(network):
    faulty = parse_faults("saf:0.3").draw(layers_of(network)).apply(network)
    assert FaultMap.from_network(faulty).ratio == 0.3
    assert parse_faults(None).draw(layers_of(network)).apply(faulty).synapses[0].stuck_mask is None
    with pytest.raises(HwgenError, match="other layers"):
        parse_faults("saf:0.3").draw(LAYERS).apply(network)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("saf", "cannot parse"),
        ("saf:30", "0 to 1"),
        ("saf:0,3", "0 to 1"),
        ("saf:nan", "0 to 1"),
        ("saf:0.1/0.2", "2 ratios for 3 layers"),
        ("saf:0.1:sigma=1", "no option 'sigma'"),
        ("saf:0.1:sa=0/0", "SA0/SA1"),
        ("saf:0.1:layers=0", "no layer '0'"),
        ("saf:0.1:onset=1:onset=2", "twice"),
        ("gone.csv", "no such fault map"),
    ],
)
def test_a_bad_string_is_named(text, cause):
    with pytest.raises(HwgenError, match=cause):
        draw_faults(text)


TOKENS = [
    "saf:",
    "rwf:",
    "0.5",
    "1",
    "-",
    "e9",
    ":",
    "/",
    "+",
    ",",
    "%",
    ":sa=",
    ":layers=",
    ":seed=",
]


@given(st.lists(st.sampled_from(TOKENS) | st.text(max_size=2), max_size=7).map("".join))
def test_any_string_is_drawn_or_refused(text):
    with contextlib.suppress(HwgenError):
        assert 0 <= parse_faults(f"saf:0.5{text}").draw(LAYERS[1:]).ratio <= 1


def test_bit_errors_flip_each_bit_independently(network):
    node = parse_faults("ber:0.05").draw(layers_of(network)).apply(network).synapses[0]
    flips = np.unpackbits(
        (node.read_weights ^ node.weights).astype(np.uint8).reshape(-1, 1), axis=1
    )
    assert flips.mean(axis=0) == pytest.approx([0.05] * 8, abs=0.004)
    assert np.mean(flips.sum(axis=1) == 0) == pytest.approx(0.95**8, abs=0.01)


def test_range_of_ratios_is_drawn_only_at_one_ratio():
    spec = parse_faults("saf:10%..0.5:sa=1/1")
    assert spec.ratio_range == (0.1, 0.5) and str(spec.with_ratio(0.2)) == "saf:0.2:sa=1/1"
    with pytest.raises(HwgenError, match=r"range of ratios.*saf:0\.3:sa=1/1"):
        spec.draw(LAYERS)


def test_all_targets_include_every_parameter_and_keep_the_weight_map():
    network = create_spiking_mlp(20, 40, 10, faults="none")
    layers = layers_of(network)
    weights_only, fault_map = (
        parse_faults(t).draw(layers) for t in ("saf:0.3", "saf:0.3:targets=all")
    )
    assert np.array_equal(*(m.layers["dense0"].stuck_value for m in (weights_only, fault_map)))
    for node in fault_map.apply(network).nodes:
        for field, bits in node.get_stored_bits().items():
            if field != "weights":
                is_stuck = fault_map.parameters[node.name, field].stuck_mask != 0
                values, original = getattr(node, field), getattr(network.by_name[node.name], field)
                rails = {0, 2**bits - 1} if field == "decay" else {2 ** (bits - 1) - 1}
                assert is_stuck.mean() == 0.3 and set(np.abs(values[is_stuck])) <= rails
                assert (values == original)[~is_stuck].all()
