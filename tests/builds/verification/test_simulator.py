from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hwgen.network import reference
from hwgen_common.errors import DeviceError, DeviceTimeout
from hwgen_common.formats.engine_records import Probe
from hwgen_common.formats.registers import Register
from hwgen_common.formats.wire import Layout
from hwgen_sim import probes
from hwgen_sim.verilator import Simulator
from support.networks import draw_inputs

HIDDEN = "neuron2"


def open_simulator(directory, **options):
    return Simulator(directory, samples_expected=1, **options)


def compute_outputs(simulator, inputs):
    wire = simulator.manifest.wire
    return wire.unpack(simulator.exchange(wire.pack(inputs)))


def find_probe(simulator, site):
    return [(p.node, p.site) for p in simulator.manifest.probes].index((HIDDEN, site))


def test_simulators_in_one_process_are_independent(built, network):
    def check_simulator(seed):
        inputs = draw_inputs(network, 40, seed=seed)
        with open_simulator(built, taps=True, stalls=seed / 4, seed=seed) as simulator:
            assert np.array_equal(
                compute_outputs(simulator, inputs), reference.run(network, inputs)
            )
            spikes = simulator.take_taps(40)[find_probe(simulator, "output")]
            assert np.array_equal(spikes, reference.trace(network, inputs)[HIDDEN])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check_simulator, range(3)))


def test_stalls_are_seeded_and_slow_the_stream(built, network):
    def measure_cycles(**options):
        with open_simulator(built, **options) as simulator:
            compute_outputs(simulator, draw_inputs(network, 10))
            return simulator.result_cycles.tolist()

    assert (
        measure_cycles(stalls=0.9, seed=1)
        == measure_cycles(stalls=0.9, seed=1)
        != measure_cycles(stalls=0.9, seed=2)
    )
    assert measure_cycles(stalls=0.9)[-1] > measure_cycles()[-1]


@pytest.mark.parametrize("site", ["output", "membrane"])
def test_a_force_repeats_each_sample_until_released(built, network, site):
    keep, flip = np.full((3, 12), -1), np.zeros((3, 12), int)
    keep[1, 4], flip[1, 4] = 0, 1 if site == "output" else 100

    def apply_force(self, name, step, values):
        return values & keep[step] ^ flip[step] if name == HIDDEN else values

    fault = type("Forced", (reference.FaultHook,), {f"intercept_{site}": apply_force})()
    inputs = draw_inputs(network, 20)
    fault_free, faulty = reference.run(network, inputs), reference.run(network, inputs, fault)
    assert not np.array_equal(fault_free, faulty)
    with open_simulator(built) as simulator:
        simulator.force(find_probe(simulator, site), keep, flip)
        assert np.array_equal(compute_outputs(simulator, inputs), faulty)
        simulator.release()
        assert np.array_equal(compute_outputs(simulator, inputs), fault_free)


def test_half_a_sample_times_out_and_a_reset_recovers(built, network):
    inputs = draw_inputs(network, 2)
    with open_simulator(built) as simulator:
        wire = simulator.manifest.wire
        simulator.send(wire.pack(inputs)[0, : wire.frame_bytes])
        with pytest.raises(DeviceTimeout, match="gave no result"):
            simulator.receive(1)
        simulator.reset()
        assert np.array_equal(compute_outputs(simulator, inputs), reference.run(network, inputs))
        assert simulator.read_register(Register.SAMPLES_OUT) == 2
    with pytest.raises(DeviceError, match="closed"):
        simulator.idle(1)


def test_a_sample_can_be_fed_a_frame_at_a_time(built, network):
    inputs = draw_inputs(network, 1)
    with open_simulator(built, taps=True) as simulator:
        wire = simulator.manifest.wire
        for frame in wire.pack(inputs).reshape(wire.frames, -1):
            assert simulator.finished == 0
            simulator.send(frame)
            simulator.settle()
        assert simulator.finished == 1
        assert np.array_equal(wire.unpack(simulator.receive(1)), reference.run(network, inputs))


@given(st.data(), st.integers(1, 62), st.booleans(), st.sampled_from([1, 2, 3, 8, 40]))
def test_probe_words_match_a_plain_packing(data, bits, signed, width):
    field, slots = 1 << (bits - 1).bit_length(), -(-5 // width) * width
    layout = Layout((5, 2, 1), slots, field, signed)
    probe = Probe(node="n", site="output", layout=layout, width=width, bits=bits, frames=2)
    low = -(1 << bits - 1) if signed else 0
    integers = data.draw(st.lists(st.integers(low, low + 2**bits - 1), min_size=20, max_size=20))
    values = np.reshape(integers, (2, 5, 2, 1))
    words = []
    for frame, row in np.ndindex(2, 2):
        pixel = [*values[frame, :, row, 0].tolist(), *[0] * (slots - 5)]
        for start in range(0, slots, width):
            beat = sum(v % 2**bits << n * field for n, v in enumerate(pixel[start : start + width]))
            words += [(beat >> shift) % 2**32 for shift in range(0, width * field, 32)]
    assert probes.pack_words(probe, values).tolist() == words
    assert probes.unpack_words(probe, np.array(words, np.uint32))[0].tolist() == values.tolist()
