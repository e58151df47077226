"""Streaming cores, against the reference run on each sequence as one long sample."""

from dataclasses import replace

import numpy as np
import pytest

import hwgen
from hwgen.network import reference
from hwgen.network.nodes import Add, Delay
from hwgen_sim.verilator import Simulator
from support.networks import (
    RandomNetworkBuilder,
    create_conv_network,
    create_imported_network,
    create_recurrent_network,
    draw_inputs,
    wrap_as_model,
)


def create_delayed_network():
    builder = RandomNetworkBuilder(3, (5,), high=3, steps=4)
    spikes = builder.add_neuron(bits=8)
    builder.add_node(Delay, "delay", shape=(5,), steps=3)
    builder.add_neuron(bits=8, scaled=False, emits="membrane", reset="none")
    builder.add_node(Add, "add", other=spikes)
    return builder.build_network()


def run_sequence(network, frames):
    unrolled = replace(network, steps=len(frames), constant_input=False)
    return reference.run(unrolled, frames[None])[0]


@pytest.mark.parametrize(
    ("network", "lengths", "stalls"),
    [
        (create_recurrent_network(0, constant=False), (10_000, 1, 2, 40), 0.3),
        (create_delayed_network(), (1, 7, 2, 1, 1, 3, 200), 0),
        (create_conv_network(1), (30, 1, 5), 0.7),
    ],
    ids=["recurrent", "delayed", "convolutional"],
)
def test_sequences_are_exact_however_they_are_cut(network, lengths, stalls, tmp_path):
    hwgen.build(wrap_as_model(network), tmp_path / "design", streaming=True)
    frames = draw_inputs(network.as_streaming(), sum(lengths), 0.5)
    ends = np.cumsum(lengths)
    starts_sequence = np.isin(np.arange(len(frames)), ends)  # a reset starts the first one
    expected = [run_sequence(network, part) for part in np.split(frames[:, 0], ends[:-1])]
    cuts = np.unique(np.random.default_rng(0).integers(1, len(frames), 9))
    with Simulator(tmp_path / "design", stalls=stalls) as simulator:
        wire = simulator.manifest.wire
        requests = np.split(wire.pack(frames, starts_sequence), cuts)
        outputs = [wire.unpack(simulator.exchange(records))[:, 0] for records in requests]
    assert np.array_equal(np.concatenate(outputs), np.concatenate(expected))
    assert not np.array_equal(expected[0][1:5], run_sequence(network, frames[1:5, 0]))


def test_eval_and_verify_follow_a_recording(tmp_path):
    network = create_delayed_network()
    model, frames = wrap_as_model(network), draw_inputs(network.as_streaming(), 1501, 0.5)[:, 0]
    labels = run_sequence(network, frames).argmax(axis=1)
    labels[:500] = (labels[:500] + 1) % 5
    np.savez(tmp_path / "recording.npz", recording=frames, labels=labels)
    hwgen.build(model, tmp_path / "design", streaming=True, fault_masks="ram")
    for result in (
        hwgen.evaluate(model, data=tmp_path / "recording.npz", streaming=True),
        hwgen.verify(tmp_path / "design", data=tmp_path / "recording.npz", stalls=0.3),
    ):
        assert (result.samples, result.accuracy) == (1501, pytest.approx(1001 / 1501))


def test_per_step_scales_are_refused(tmp_path):
    with pytest.raises(hwgen.HwgenError, match="same arithmetic on every step"):
        hwgen.build(wrap_as_model(create_imported_network(4)), tmp_path, streaming=True)
