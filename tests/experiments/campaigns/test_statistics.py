"""Sample sizes, weights and confidence intervals."""

import numpy as np
import pytest

from hwgen.experiments.campaigns.faults import BIT_KINDS, FLIP
from hwgen.experiments.campaigns.model_under_test import ModelUnderTest
from hwgen.experiments.campaigns.outcomes import OUTCOME
from hwgen.experiments.campaigns.sampling import FaultList, compute_sample_size, draw_faults
from hwgen.experiments.campaigns.simulator.injections import lower_faults
from hwgen.experiments.campaigns.simulator.injector import Injector
from hwgen.experiments.campaigns.simulator.program import lower_network
from hwgen.experiments.campaigns.sites import TARGETS, list_nominal_sites
from hwgen.experiments.campaigns.statistics import CampaignStatistics
from support import networks


@pytest.mark.parametrize(
    ("population", "margin", "confidence", "size"),
    [
        (10**12, 0.01, 0.99, 16_588),
        (10**9, 0.05, 0.95, 385),
        (1000, 0.05, 0.95, 278),
        (9, 0, 0.9, 9),
    ],
)
def test_sample_sizes_are_those_of_the_published_tables(population, margin, confidence, size):
    assert compute_sample_size(population, margin, confidence) == size


def test_small_sites_get_their_own_samples_and_the_weights_compensate():
    sites = list_nominal_sites(networks.create_spiking_mlp(784, 200, 10))
    fault_list = draw_faults(sites, TARGETS, BIT_KINDS)
    faults, sizes = fault_list.faults, fault_list.sample_sizes
    numbers = {(site.layer, site.target): number for number, site in enumerate(sites)}
    weights, thresholds = numbers["dense0", "weight"], numbers["dense0", "threshold"]
    assert fault_list.populations[[weights, thresholds]].tolist() == [784 * 200 * 18, 200 * 8 * 3]
    assert sizes[thresholds] == 161  # in proportion to its size it would get 27
    assert sizes[numbers["dense0", "bias"]] == 32 * 12
    assert sizes[numbers["dense3", "bias"]] == 10 * 32 * 3
    assert 16_500 < len(faults) == len(np.unique(faults)) < 20_000
    assert fault_list.weights.sum() == pytest.approx(fault_list.populations.sum())
    assert np.ptp(np.bincount(faults["bit"][faults["site"] == thresholds])) <= 1
    assert np.array_equal(faults, draw_faults(sites, TARGETS, BIT_KINDS).faults)
    assert not np.array_equal(faults, draw_faults(sites, TARGETS, BIT_KINDS, seed=1).faults)


def create_statistics(sites, fault_list, sdc1, sample_count):
    outcomes = np.zeros(len(fault_list.faults), OUTCOME)
    outcomes["samples"], outcomes["sdc1"] = sample_count, sdc1
    return CampaignStatistics(
        sites=sites, fault_list=fault_list, outcomes=outcomes, confidence=0.95, metric=0
    )


def test_estimates_are_unbiased_and_intervals_cover_the_exhaustive_rates():
    network = networks.create_spiking_mlp(60, 24, 4, seed=1)
    sites, program = list_nominal_sites(network), lower_network(network)
    population = draw_faults(sites, TARGETS, BIT_KINDS, margin=0)
    model = ModelUnderTest(network, networks.wrap_as_model(network).pipeline)
    injector = Injector(program, lower_faults(program, sites, population.faults))
    sdc1 = injector.count_outcomes(model, networks.draw_inputs(network, 40), np.zeros(40))[0][:, 1]
    indices = {fault: index for index, fault in enumerate(population.faults.tolist())}

    def estimate_rates(fault_list):
        counts = sdc1[[indices[fault] for fault in fault_list.faults.tolist()]]
        statistics = create_statistics(sites, fault_list, counts, 40)
        groups = [statistics.total, *statistics.group_by("target")]
        return np.array(
            [*(group.sdc1 for group in groups), statistics.compute_failure_rates(1e6).fit]
        )

    exact, low, high = estimate_rates(population).T
    assert exact[0] == pytest.approx(sdc1.mean() / 40)
    # At 10⁶ FIT per Mbit, the FIT is the number of stored bits whose flip changes any class.
    is_stored = np.array([site.target != "spike" for site in sites])[population.faults["site"]]
    assert exact[-1] == pytest.approx(
        (sdc1[is_stored & (population.faults["kind"] == FLIP)] > 0).sum()
    )
    assert np.array_equal(low, high)
    samples = [draw_faults(sites, TARGETS, BIT_KINDS, margin=0.02, seed=seed) for seed in range(40)]
    value, low, high = np.array([estimate_rates(sample) for sample in samples]).transpose(2, 0, 1)
    assert value.mean(axis=0)[[0, -1]] == pytest.approx(exact[[0, -1]], rel=0.02)
    assert ((low <= exact) & (exact <= high)).mean() >= 0.95
    assert (high - low)[:, 0].mean() < 0.5 * exact[0]


def test_no_row_is_ranked_on_three_faults_or_fewer():
    sites = list_nominal_sites(networks.create_spiking_mlp(8, 4, 2))
    faults = draw_faults(sites, ["weight"], ["flip"], margin=0).faults
    first, second = (faults[faults["site"] == number] for number in np.unique(faults["site"]))
    sparse_bits = first[np.isin(first["bit"], [1, 2])][:4]
    faults = np.concatenate([first[first["bit"] == 0], sparse_bits, second[:3]])
    fault_list = FaultList(faults, np.bincount(faults["site"], minlength=len(sites)))
    ranking = create_statistics(sites, fault_list, faults["bit"], 10).ranking
    rows = [(row.site.node, row.bit, row.group.fault_count, row.bit_count) for row in ranking]
    assert rows == [("dense0", None, 4, 2 * 32), ("dense0", 0, 32, 32)]
