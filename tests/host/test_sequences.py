"""Recordings and Triton's sequences on a streaming design, under Verilator."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.http as triton

import hwgen
from hwgen.builds.devices import read_program
from hwgen.network.nodes import Delay
from hwgen.network.recordings import score_recording
from hwgen_common.errors import HwgenError
from hwgen_common.formats.cell_faults import CellFaults
from hwgen_common.formats.contents import list_all_banks
from hwgen_host.driver import Driver
from hwgen_host.sequence_state import SequenceLost, SequenceState
from hwgen_sim.verilator import Simulator
from support.clients import encode_request, get_metric, post_request
from support.host import run_daemon
from support.networks import RandomNetworkBuilder, create_spiking_mlp, wrap_as_model


@pytest.fixture(scope="module")
def model():
    return wrap_as_model(create_spiking_mlp(12, 8, 4))


@pytest.fixture(scope="module")
def build_directory(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("streaming") / "design"
    return hwgen.build(model, path, streaming=True, target_cycles=60).path


def draw_recording(frame_count, seed=0):
    return np.random.default_rng(seed).integers(2, size=(frame_count, 12), dtype=np.uint8)


def split_randomly(recording, part_count, seed=0):
    cuts = np.random.default_rng(seed).choice(len(recording) - 1, part_count - 1, replace=False)
    return np.split(recording, np.sort(cuts) + 1)


def send_part(address, part, **parameters):
    return post_request(address, *encode_request(part, parameters=parameters))


def test_run_follows_each_recording_from_its_start(build_directory, model, tmp_path, monkeypatch):
    monkeypatch.setattr("hwgen_host.sequence_state.MAX_BATCH_BYTES", 2000)
    first, second = draw_recording(1001), draw_recording(3, seed=1)
    expected = [score_recording(model, recording) for recording in (first, second)]
    np.savez(tmp_path / "a.npz", recording=first, labels=expected[0].argmax(axis=1))
    np.save(tmp_path / "b.npy", second)
    hwgen.run(build_directory, [tmp_path / "a.npz", tmp_path / "b.npy"], scores=tmp_path / "s.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "s.npy"), np.concatenate(expected))
    assert hwgen.run(build_directory, tmp_path / "a.npz").accuracy == 1
    as_samples = hwgen.run(build_directory, first[:10].reshape(5, 2, 12))
    assert as_samples.predictions == expected[0][:10].argmax(axis=1).tolist()


@pytest.mark.parametrize("max_history_bytes", [0, 300, 1 << 20])
def test_a_sequence_survives_a_reset_and_a_bad_frame(
    build_directory, model, max_history_bytes, monkeypatch
):
    monkeypatch.setattr("hwgen_host.sequence_state.MAX_BATCH_BYTES", 200)
    recording, simulator = draw_recording(60), Simulator(build_directory)
    with Driver(build_directory, simulator) as driver:
        state = SequenceState(driver, max_history_bytes)
        parts = [state.compute_scores(recording[:20])]
        simulator.reset()
        parts.append(state.compute_scores(recording[20:40]))
        with pytest.raises(HwgenError):
            state.compute_scores(np.r_[recording, recording[:1] + 7])
        parts.append(state.compute_scores(recording[40:]))
    np.testing.assert_array_equal(np.concatenate(parts), score_recording(model, recording))


def test_the_cost_of_a_switch_does_not_grow_with_the_sequence(build_directory, model):
    recordings, simulator = [draw_recording(1500, n) for n in range(2)], Simulator(build_directory)
    with Driver(build_directory, simulator) as driver:
        states, parts, cycles = [SequenceState(driver, 1 << 20) for _ in recordings], ([], []), []
        for start in range(0, 1500, 100):
            start_cycle = simulator.cycle
            for state, recording, scores in zip(states, recordings, parts, strict=True):
                scores.append(state.compute_scores(recording[start : start + 100]))
            cycles.append(simulator.cycle - start_cycle)
    for recording, scores in zip(recordings, parts, strict=True):
        np.testing.assert_array_equal(np.concatenate(scores), score_recording(model, recording))
    assert sum(cycles[-4:]) < 1.2 * sum(cycles[1:5])


def test_a_checkpoint_excludes_a_faulty_row_and_follows_it_to_a_spare_row(model, tmp_path):
    built = hwgen.build(model, tmp_path / "b", streaming=True, fault_masks="ram", target_cycles=60)
    recording, simulator = draw_recording(400), Simulator(built.path, samples_expected=1)
    manifest = simulator.manifest
    with Driver(built.path, simulator, read_program(built.path, manifest, None)) as driver:
        state = SequenceState(driver, 0)
        parts = [state.compute_scores(recording[:100])]
        ((name, rows),) = driver.save_membranes().items()
        bank = [bank.memory for bank in list_all_banks(manifest)].index(name)
        for row, cells in enumerate(rows[:3]):
            fault = CellFaults.create_stuck_cell(bank, row, 0, 1 - int(cells[0]))
            simulator.inject_faults(fault)
        assert driver.save_membranes() is None
        for part in np.split(recording[100:], 60):
            parts.append(state.compute_scores(part))
            SequenceState(driver, 0).compute_scores(part[::-1])
        assert driver.last_repair.stuck_cell_count == 3
    np.testing.assert_array_equal(np.concatenate(parts), score_recording(model, recording))


def test_a_sequence_with_a_delay_is_replayed_up_to_its_history_limit(tmp_path):
    builder = RandomNetworkBuilder(3, (12,), steps=4)
    builder.add_neuron(bits=8)
    builder.add_node(Delay, "delay", shape=(12,), steps=3)
    model, recording = wrap_as_model(builder.build_network()), draw_recording(20)
    path = hwgen.build(model, tmp_path / "design", streaming=True).path
    with Driver(path, Simulator(path, samples_expected=1)) as driver:
        state, unreplayable = SequenceState(driver, 1 << 20), SequenceState(driver, 0)
        parts = [state.compute_scores(recording[:10])]
        unreplayable.compute_scores(recording[:5])
        parts.append(state.compute_scores(recording[10:]))
        with pytest.raises(SequenceLost, match="after 5 steps"):
            unreplayable.compute_scores(recording[5:])
    np.testing.assert_array_equal(np.concatenate(parts), score_recording(model, recording))


def test_a_long_sequence_is_exact_however_it_is_split(build_directory, model):
    recording = draw_recording(10_000)
    parts, scores = split_randomly(recording, 30), []
    with (
        run_daemon(build_directory, Simulator(build_directory, stalls=0.3)) as address,
        triton.InferenceServerClient(address) as client,
    ):
        assert client.get_model_metadata("hwgen")["inputs"][0]["shape"] == [-1, 12]
        for index, part in enumerate(parts):
            part = part[None] if index % 2 else part
            tensor = triton.InferInput("input", list(part.shape), "UINT8").set_data_from_numpy(part)
            flags = {"sequence_start": index == 0, "sequence_end": index == len(parts) - 1}
            scores.append(
                client.infer("hwgen", [tensor], sequence_id=7, **flags).as_numpy("scores")
            )
        assert get_metric(address, "hwgen_open_sequences") == 0
    np.testing.assert_array_equal(np.concatenate(scores), score_recording(model, recording))


def test_concurrent_sequences_never_mix(build_directory, model):
    def run_client(seed):
        recording, scores = draw_recording(120, seed), []
        for index, part in enumerate(split_randomly(recording, 12, seed)):
            sequence = {"sequence_id": f"client {seed}", "sequence_start": index == 0}
            scores.append(send_part(address, part, **sequence)[2])
            # A request without a sequence takes the core between any two of the sequence's.
            np.testing.assert_array_equal(send_part(address, part)[2], score_recording(model, part))
        np.testing.assert_array_equal(np.concatenate(scores), score_recording(model, recording))

    with run_daemon(build_directory, Simulator(build_directory)) as address:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(run_client, range(3)))


def test_sequence_limits(build_directory, monkeypatch):
    part, start = draw_recording(2), {"sequence_start": True}
    with run_daemon(build_directory, Simulator(build_directory), queue=2) as address:
        status, fields, _ = send_part(address, part, sequence_id=1)
        assert (status, "set sequence_start" in fields["error"]) == (400, True)
        statuses = [send_part(address, part, sequence_id=n, **start)[0] for n in (1, 2, 3)]
        assert statuses == [200, 200, 429]
        monkeypatch.setattr(SequenceState, "is_replayable", False)
        assert send_part(address, part, sequence_id=1)[0] == 429
        assert send_part(address, part[:0], sequence_id=2, sequence_end=True)[0] == 200
        assert send_part(address, part, sequence_id=1)[0] == 200
    with run_daemon(
        build_directory, Simulator(build_directory), sequence_timeout_seconds=0
    ) as address:
        assert send_part(address, part, sequence_id=1, **start)[0] == 200
        assert send_part(address, part, sequence_id=1)[0] == 400
