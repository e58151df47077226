import numpy as np
import pytest

from hwgen.network.activity import create_activity_profile, measure_activity
from support.networks import RandomNetworkBuilder


def test_sampled_windows_follow_the_measured_counts_and_channels():
    builder = RandomNetworkBuilder(0, (4, 6, 6), steps=1)
    builder.add_synapse(1, (3, 3))
    network = builder.build_network()
    generator = np.random.default_rng(0)
    channel_densities = np.array([0, 0.1, 0.2, 0.5]).reshape(4, 1, 1)
    sample_factors = generator.choice([0.2, 1.8], (200, 1, 1, 1, 1))
    inputs = 1 * (generator.random((200, 1, 4, 6, 6)) < channel_densities * sample_factors)
    counts = [inputs[..., y : y + 3, x : x + 3].sum(axis=(1, 2, 3, 4)) for y, x in np.ndindex(4, 4)]

    statistics = measure_activity(network, inputs).compute_statistics()
    profile = create_activity_profile(network.synapses[0], {}, statistics)
    windows = profile.evaluate_windows("all", lambda windows: windows, worst_case=False)
    assert windows.sum(axis=1).mean() == pytest.approx(np.mean(counts), rel=0.03)
    assert windows.sum(axis=1).std() == pytest.approx(np.std(counts), rel=0.05)
    by_channel = windows.reshape(len(windows), 4, 9).mean(axis=(0, 2))
    assert by_channel == pytest.approx(inputs.mean(axis=(0, 1, 3, 4)), abs=0.05)


def test_sampled_windows_keep_the_inputs_of_different_steps_apart():
    builder = RandomNetworkBuilder(0, (8,), steps=2)
    builder.add_synapse(1)
    network = builder.build_network()
    fragments = np.array([[1, 0] * 4, [0, 1] * 4])
    statistics = measure_activity(network, np.tile(fragments, (10, 1, 1))).compute_statistics()
    profile = create_activity_profile(network.synapses[0], {}, statistics)
    windows = profile.evaluate_windows("all", lambda windows: windows, worst_case=False)
    assert np.array_equal(np.unique(windows, axis=0), fragments[::-1])


@pytest.mark.parametrize("stored", [np.array([np.nan]), np.zeros((2, 2)), np.zeros(0)])
def test_malformed_statistics_fall_back_on_the_mean(stored):
    builder = RandomNetworkBuilder(0, (1000,))
    name = builder.add_synapse(1)
    statistics = {f"activity/{name}/{key}": stored for key in ("windows", "samples", "channels")}
    profile = create_activity_profile(builder.nodes[0], {"input": 0.3}, statistics)
    windows = profile.evaluate_windows("all", lambda windows: windows, worst_case=False)
    assert windows.mean() == pytest.approx(0.3, abs=0.005)
