import threading
from dataclasses import replace

import numpy as np
import pytest

from hwgen.builds.devices import read_program
from hwgen.network import reference
from hwgen_common.errors import DeviceError, DeviceTimeout, HwgenError
from hwgen_common.formats.registers import MemoryCommand, Register
from hwgen_host.core_access import EMPTY, load_contents, read_contents_hash
from hwgen_host.driver import DeviceProgram, Driver, MemoryCorruption
from hwgen_host.pipeline import Encoder, Pipeline
from support.host import ReferenceDevice


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(Pipeline, "batch_size", 16)


@pytest.mark.parametrize("count", [0, 1, 16, 17, 200])
def test_scores_equal_the_reference_at_any_count(rom_build, model, images, count, small_batches):
    device, batch_sizes = ReferenceDevice(rom_build), []
    with Driver(rom_build, device) as driver:
        scores = driver.compute_scores(images[:count], on_progress=batch_sizes.append)
    np.testing.assert_array_equal(scores, model.scores(images)[:count])
    assert (sum(batch_sizes), driver.counters.resets, device.closed) == (count, 0, True)


def test_a_batch_cut_is_searched_once_for_the_whole_call(rom_build, model, images, small_batches):
    transposed = images.swapaxes(2, 3)
    outputs = reference.run(model.network, model.pipeline.encode(transposed, "batch"))
    with Driver(rom_build, ReferenceDevice(rom_build)) as driver:
        np.testing.assert_array_equal(
            driver.compute_scores(transposed, "batch"), model.pipeline.decode(outputs)
        )
        assert not np.array_equal(
            driver.compute_scores(transposed, "batch"), driver.compute_scores(transposed)
        )


def test_the_next_batch_is_prepared_during_an_exchange(
    rom_build, images, small_batches, monkeypatch
):
    encoded, encode, overlapped = threading.Semaphore(0), Pipeline.encode, []
    monkeypatch.setattr(Pipeline, "encode", lambda *args: (encode(*args), encoded.release())[0])
    device = ReferenceDevice(rom_build)
    device.events.append(lambda: overlapped.extend(encoded.acquire(timeout=20) for _ in range(2)))
    with Driver(rom_build, device) as driver:
        driver.compute_scores(images)
    assert overlapped == [True, True]


@pytest.mark.parametrize(
    ("register", "cause"),
    [
        (Register.MAGIC, "no hwgen core"),
        (Register.VERSION, "protocol"),
        (Register.STRUCTURE_LOW, "holds the design"),
        (Register.STRUCTURE_HIGH, "holds the design"),
        (Register.CONTENTS_LOW, "holds the weights"),
        (Register.CONTENTS_HIGH, "holds the weights"),
    ],
)
def test_another_design_is_rejected(rom_build, register, cause):
    device = ReferenceDevice(rom_build)
    device.registers[register] ^= 4
    with pytest.raises(HwgenError, match=cause):
        with Driver(rom_build, device) as driver:
            driver.check_device()
    assert device.closed


@pytest.mark.parametrize("event", ["timeout", "power"])
@pytest.mark.parametrize("exchange_count", [0, 5])
def test_a_device_failure_causes_a_reset_and_no_wrong_result(
    ram_build, model, images, event, exchange_count, small_batches
):
    device = ReferenceDevice(ram_build)
    device.events.extend([None] * exchange_count + [event])
    with Driver(ram_build, device) as driver:
        np.testing.assert_array_equal(driver.compute_scores(images), model.scores(images))
    assert driver.counters.resets == 1


@pytest.mark.parametrize("design", ["rom", "ram"])
def test_results_after_a_memory_error_are_discarded(request, design, model, images, small_batches):
    build_directory = request.getfixturevalue(f"{design}_build")
    device = ReferenceDevice(build_directory)
    device.events.extend([None, "upset"])
    with Driver(build_directory, device) as driver:
        np.testing.assert_array_equal(driver.compute_scores(images), model.scores(images))
        assert (driver.counters.memory_errors, driver.counters.self_tests) == (1, 0)
        device.events.extend(["upset"] * 2)
        with pytest.raises(MemoryCorruption, match="reports a memory error"):
            driver.compute_scores(images[:1])


def test_a_second_timeout_is_an_error_and_the_next_call_works(rom_build, model, images):
    device = ReferenceDevice(rom_build)
    device.events.extend(["timeout"] * 2)
    with Driver(rom_build, device) as driver:
        with pytest.raises(DeviceTimeout):
            driver.compute_scores(images[:1])
        assert driver.failure
        np.testing.assert_array_equal(driver.compute_scores(images), model.scores(images))
        assert not driver.failure


def test_a_ram_design_is_loaded_once_and_never_silently_replaced(ram_build, other_model, images):
    device = ReferenceDevice(ram_build, other_model)
    for _ in range(2):
        with Driver(ram_build, device) as driver:
            driver.check_device()
        assert device.stored_row_count == sum(bank.rows for bank in device.manifest.banks)

    program = read_program(ram_build, device.manifest, other_model)
    with Driver(ram_build, device, program, replace_model=True) as driver:
        device.events.append("power")
        np.testing.assert_array_equal(driver.compute_scores(images), other_model.scores(images))
    with pytest.raises(HwgenError, match="holds another model"):
        Driver(ram_build, device)


def test_a_failed_swap_keeps_the_previous_model(ram_build, model, other_model, images):
    device = ReferenceDevice(ram_build, other_model)
    program, execute_command = (
        read_program(ram_build, device.manifest, other_model),
        device.execute_command,
    )
    with Driver(ram_build, device) as driver:
        too_wide = DeviceProgram(
            replace(model.pipeline, encoder=Encoder("bits", 4)), program.contents
        )
        with pytest.raises(HwgenError, match="does not fit"):
            driver.load(too_wide)

        device.execute_command = lambda command: (
            command == MemoryCommand.STORE and execute_command(command)
        )
        with pytest.raises(DeviceError, match="reads back wrongly"):
            driver.load(program)
        assert read_contents_hash(device) == EMPTY
        device.execute_command = execute_command
        np.testing.assert_array_equal(driver.compute_scores(images), model.scores(images))


def test_a_full_read_back_finds_one_bad_bit(ram_build):
    device = ReferenceDevice(ram_build)
    contents, execute_command = device.known_models[0][0], device.execute_command
    bank = int(np.argmax([len(words) for words in contents.banks]))

    def execute_with_stuck_cell(command):
        device.banks[bank][5, 0] = contents.banks[bank][5, 0] ^ 1
        execute_command(command)

    device.execute_command = execute_with_stuck_cell
    with pytest.raises(DeviceError, match=f"bank {bank}, row 5 "):
        load_contents(device, contents, check_all=True)
