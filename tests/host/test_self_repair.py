"""The driver and the daemon on a simulated device whose memory cells are faulty."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner

import hwgen
from hwgen.builds import devices
from hwgen.builds.injection import draw_cell_faults
from hwgen.builds.simulated_device import SimulatedDevice
from hwgen.cli.main import main
from hwgen.faults import layers_of, parse_faults
from hwgen.faults.calibration import calibrate_model
from hwgen.network.model import Model
from hwgen_common.errors import HwgenError
from hwgen_host.driver import Driver, MemoryCorruption
from support.clients import encode_request, get_metric, get_route, post_request, wait_until
from support.host import run_daemon


@pytest.fixture(scope="module")
def samples(images):
    return images[:12]


@pytest.fixture(scope="module")
def trained_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("repair") / "model.safetensors"
    hwgen.train(path, model="mlp:784-8-10", samples=500, epochs=1)
    return Model.load(path)


@pytest.fixture(scope="module")
def trained_build(trained_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("repair") / "ram"
    return hwgen.build(trained_model, path, fault_masks="ram", target_cycles=2000).path


def compute_calibrated_scores(trained_model, spec, samples):
    fault_map = parse_faults(spec).draw(layers_of(trained_model.network), 0)
    return calibrate_model(trained_model, fault_map).scores(samples)


def test_the_daemon_repairs_faults_that_grow_in_service(
    trained_build, trained_model, samples, monkeypatch
):
    repair, has_started, may_finish = (
        devices._repair,
        threading.Semaphore(0),
        threading.Semaphore(0),
    )

    def pause_and_repair(*arguments):
        has_started.release()
        assert may_finish.acquire(timeout=120)
        return repair(*arguments)

    def check_not_ready():
        assert has_started.acquire(timeout=120)
        assert get_route(address, "/v2/health/live")[0] == 200
        assert get_route(address, "/v2/health/ready")[0] == 503
        assert post_request(address, *request)[0] == 503
        assert get_metric(address, "hwgen_repairing") == 1
        may_finish.release()

    monkeypatch.setattr(devices, "_repair", pause_and_repair)
    device = SimulatedDevice(trained_build, ["saf:0.1", f"saf:0.3:after={len(samples) + 5}"], None)
    request = encode_request(samples)
    with (
        run_daemon(trained_build, device, wait_for_ready=False) as address,
        ThreadPoolExecutor(1) as pool,
    ):
        check_not_ready()
        wait_until(lambda: get_route(address, "/v2/health/ready")[0] == 200)
        expected = compute_calibrated_scores(trained_model, "saf:0.1", samples)
        np.testing.assert_array_equal(post_request(address, *request)[2], expected)
        first_fault_count = get_metric(address, "hwgen_faults")

        # The damage occurs inside this request, so all of it is computed again after the repair.
        response = pool.submit(post_request, address, *request)
        check_not_ready()
        expected = compute_calibrated_scores(trained_model, "saf:0.3", samples)
        np.testing.assert_array_equal(response.result()[2], expected)
        assert get_route(address, "/v2/health/ready")[0] == 200
        counters = ("memory_errors", "self_tests", "calibrations", "loads")
        assert [get_metric(address, f"hwgen_{name}_total") for name in counters] == [1, 2, 2, 2]
        assert get_metric(address, "hwgen_faults") == pytest.approx(3 * first_fault_count, rel=0.1)


def test_an_idle_device_is_repaired_and_keeps_its_identity(trained_build, trained_model, samples):
    device = SimulatedDevice(trained_build, [], None)
    device.close, close_device = lambda: None, device.close
    program = devices.read_program(trained_build, device.manifest)
    expected = compute_calibrated_scores(trained_model, "saf:0.2", samples)
    with Driver(trained_build, device, program) as driver:
        driver.check_device()
        device.inject_faults(draw_cell_faults(trained_build, "saf:0.2"))
        driver.check_device()
        assert (driver.counters.memory_errors, driver.counters.self_tests) == (1, 1)
    with Driver(trained_build, device, program) as driver:
        np.testing.assert_array_equal(driver.compute_scores(samples), expected)
        assert driver.counters.loads == 0
    close_device()


def test_run_and_load_repair_a_faulty_device(trained_build, trained_model, samples, tmp_path):
    np.save(inputs := tmp_path / "x.npy", samples)
    options = ["--device", "verilator", "--inject-faults", "saf:0.3", "--json"]
    run_result, load_result = (
        json.loads(CliRunner().invoke(main, [*map(str, command), *options]).stdout)
        for command in (["run", trained_build, inputs], ["load", trained_build])
    )
    expected = compute_calibrated_scores(trained_model, "saf:0.3", samples)
    assert run_result["predictions"] == expected.argmax(axis=1).tolist()
    assert run_result["faults"] == load_result["faults"] == pytest.approx(0.3 * 794 * 8, rel=0.05)


def test_an_upset_costs_a_reload_and_no_accuracy(trained_build, trained_model, samples, tmp_path):
    result = hwgen.run(
        trained_build, samples, inject_faults="ber:0.01:after=3", scores=tmp_path / "s.npy"
    )
    np.testing.assert_array_equal(np.load(tmp_path / "s.npy"), trained_model.scores(samples))
    assert result.faults == 0


def test_a_damaged_rom_gives_an_error_and_no_result(rom_build, samples):
    with pytest.raises(MemoryCorruption, match=r"memory error in \w+.*program the bitstream"):
        hwgen.run(rom_build, samples, inject_faults="saf:0.05:after=4")
    with pytest.raises(HwgenError, match="after must be one count"):
        hwgen.run(rom_build, samples, inject_faults="saf:0.05:after=-1")
