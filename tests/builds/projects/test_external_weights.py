"""Weights in DDR, from the driver's upload through each shell to the core's read master."""

import shutil

import numpy as np
import pytest

import hwgen
from hwgen import HwgenError
from hwgen.network import reference
from hwgen_common.errors import DeviceTimeout
from hwgen_common.formats.contents import read_contents
from hwgen_host.driver import Driver
from support.devices import f2, xdma, zynq
from support.networks import draw_inputs

DEVICE_MODELS = {"slow-f2": f2, "kv260": zynq, "nitefury": xdma}


@pytest.mark.parametrize("name", DEVICE_MODELS)
def test_results_match_the_reference(build_design, model, name, tmp_path):
    build_directory = build_design(name, weights="external", target_cycles=1000)
    inputs = draw_inputs(model.network, 6)
    with (
        DEVICE_MODELS[name].attach_device(build_directory, tmp_path, 20) as (device, connect),
        Driver(build_directory, link := connect()) as driver,
    ):
        wire = driver.manifest.wire
        if device.ddr.writable:
            device.ddr.write_errors = 1
            with pytest.raises(DeviceTimeout, match="acknowledged"):
                link.write_external_memory(read_contents(build_directory, driver.manifest).external)
        for _ in range(2):
            outputs = wire.unpack(driver.exchange(wire.pack(inputs)))
            np.testing.assert_array_equal(outputs, reference.run(model.network, inputs))
            link.reset()  # with prefetches outstanding
        assert (driver.counters.loads, driver.counters.resets) == (1, 1)
        assert device.ddr.read_beats > 0 == device.bench.handshake_violations


def test_the_nitefury_flow_needs_the_vendors_mig_project(
    build_design, vivado, tmp_path, monkeypatch
):
    source = build_design("nitefury", weights="external", target_cycles=1000)
    build_directory = shutil.copytree(source, tmp_path / "design")
    monkeypatch.delenv("MIG_PROJECT", raising=False)
    with pytest.raises(HwgenError, match="set MIG_PROJECT"):
        hwgen.bitstream(build_directory)
    settings = {"ModuleName": "other", "XADC_En": "Disabled", "C0_S_AXI_DATA_WIDTH": 128}
    monkeypatch.setenv("MIG_PROJECT", str(project := tmp_path / "board.prj"))

    def write_project():
        project.write_text("".join(f"<{key}>{value}</{key}>\n" for key, value in settings.items()))

    write_project()
    with pytest.raises(HwgenError, match="must set C0_S_AXI_ADDR_WIDTH to 30"):
        hwgen.bitstream(build_directory)
    settings |= {"C0_S_AXI_ADDR_WIDTH": 30, "C0_S_AXI_ID_WIDTH": 4, "RowAddress": 16}
    settings |= {"DataWidth": 16, "SystemClock": "Differential", "SysResetPolarity": "ACTIVE LOW"}
    settings |= {"ReferenceClock": "Use System Clock"}
    write_project()
    output_directory = hwgen.bitstream(build_directory).path.parent
    assert "<ModuleName>hwgen_mig</ModuleName>" in (output_directory / "mig.prj").read_text()
    assert ["get_pins", "mig/ui_clk"] in vivado()
