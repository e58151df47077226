"""The real transports against each board's simulated top level."""

import errno
import signal
from contextlib import closing, contextmanager

import numpy as np
import pytest

import hwgen
from hwgen.network import reference
from hwgen_common.errors import DeviceError, DeviceTimeout, HwgenError
from hwgen_common.formats.manifest import read_manifest
from hwgen_common.formats.registers import MAGIC, Register
from hwgen_host.driver import Driver
from hwgen_host.transports import f2 as f2_transport
from hwgen_host.transports import shells
from hwgen_host.transports import xdma as xdma_transport
from hwgen_host.transports.shells import RESULT_RING_BYTES, SAMPLE_RING_BYTES
from hwgen_host.transports.uart import UartTransport
from support.devices import f2, uart, xdma, zynq
from support.networks import draw_inputs

DEVICE_MODELS = {
    "alveo": xdma,
    "nitefury": xdma,
    "f2": f2,
    "slow-f2": f2,
    "f2-xdma": f2,
    "kv260": zynq,
    "serial": uart,
}


class AttachedDevice:
    def __init__(self, build_directory, network, device, connect):
        self.device, self.connect, self._network = device, connect, network
        self.link = connect()
        self.driver = Driver(build_directory, self.link)
        self.driver.check_device()
        self._wire, self._seed = self.driver.manifest.wire, 0

    def draw_samples(self, count):
        self._seed += 1
        self._inputs = draw_inputs(self._network, count, seed=self._seed)
        return self._wire.pack(self._inputs)

    def check_results(self, count, exchange=None):
        results = (exchange or self.link.exchange)(self.draw_samples(count))
        expected = reference.run(self._network, self._inputs)
        assert len(np.unique(expected, axis=0)) == count
        np.testing.assert_array_equal(self._wire.unpack(results), expected)


@pytest.fixture
def attach(build_design, model, tmp_path):
    @contextmanager
    def attach_design(name, **conditions):
        with DEVICE_MODELS[name].attach_device(build_design(name), tmp_path, **conditions) as (
            device,
            connect,
        ):
            attached = AttachedDevice(build_design(name), model.network, device, connect)
            with attached.driver:
                yield attached

    return attach_design


@pytest.mark.parametrize("name", ["alveo", "nitefury", "f2", "slow-f2", "f2-xdma", "kv260"])
@pytest.mark.parametrize("stall_percent", [0, 40])
def test_parallel_link_results_match_the_reference(attach, name, stall_percent):
    with attach(name, stall_percent=stall_percent) as setup:
        for count in (1, 100, 1, 2):
            setup.check_results(count, setup.driver.exchange)
        assert setup.link.exchange(setup.draw_samples(1)[:0]).shape[0] == 0
        assert setup.driver.counters.resets == setup.device.bench.handshake_violations == 0
        assert setup.device.max_access_seconds < setup.device.TIMEOUT_SECONDS


@pytest.mark.parametrize("name", ["alveo", "slow-f2"])
def test_every_address_responds_and_none_aliases(attach, name):
    with attach(name) as setup:
        setup.check_results(3)
        for offset in (0x1FC, 0x200, 0x218, 0x2000, 0x3018):
            setup.device.write_register(offset // 4, 1)
            assert setup.device.read_register(offset // 4) == 0
        setup.device.write_register(Register.CONTROL // 4, 1, strobes=0b0001)
        assert setup.link.read_register(Register.SAMPLES_OUT) == 3
        assert setup.link.read_register(Register.MAGIC) == MAGIC


@pytest.mark.parametrize("name", ["alveo", "f2", "kv260", "serial"])
def test_a_device_has_one_user(attach, name):
    with attach(name) as setup:
        with pytest.raises(HwgenError, match="program"):
            setup.connect()
        setup.check_results(2)
        setup.driver.close()
        with closing(setup.connect()) as link:
            assert link.read_register(Register.MAGIC) == MAGIC


@pytest.mark.parametrize(
    ("name", "device_type"),
    [("nitefury", "xdma"), ("f2", "f2"), ("kv260", "zynq"), ("serial", "uart")],
)
def test_run_reaches_each_device(build_design, model, tmp_path, name, device_type):
    inputs = draw_inputs(model.network, 5)
    with DEVICE_MODELS[name].attach_device(build_design(name), tmp_path) as (device, _):
        path = device.path if device_type in ("uart", "zynq") else None
        hwgen.run(
            build_design(name),
            inputs,
            device=device_type,
            path=path,
            scores=tmp_path / "scores.npy",
        )
    expected = reference.run(model.network, inputs).sum(axis=1)
    np.testing.assert_array_equal(np.load(tmp_path / "scores.npy"), expected)


def test_xdma_frames_by_length(attach, monkeypatch):
    monkeypatch.setattr(shells, "MAX_TRANSFER_BYTES", 3 * 4096)
    with attach("alveo") as setup:
        setup.check_results(250)
        assert setup.device.ring_wrap_tlasts == 1
        assert setup.device.read_ended_with_tlast


@pytest.mark.parametrize("name", ["alveo", "nitefury"])
@pytest.mark.parametrize(
    ("direction", "pages", "code"),
    # The ring wraps after one page, so a later failure gives a short count and no error.
    [("h2c", 0, errno.ETIMEDOUT), ("c2h", 0, 512), ("h2c", 2, None), ("c2h", 1, None)],
)
def test_xdma_recovers_from_a_timeout(attach, name, direction, pages, code):
    with attach(name) as setup:
        setup.device.stall_after_pages[direction], setup.device.timeout_errno = (
            pages,
            code or errno.ETIMEDOUT,
        )
        with pytest.raises(DeviceTimeout, match="timed out"):
            setup.link.exchange(setup.draw_samples(130))
        setup.link.reset()
        setup.check_results(5)


def test_xdma_engine_errors_are_not_timeouts(attach):
    with attach("alveo") as setup:
        setup.device.stall_after_pages["h2c"], setup.device.timeout_errno = 0, errno.EIO
        with pytest.raises(DeviceError, match="Input/output error"):
            setup.link.exchange(setup.draw_samples(1))
        setup.link.reset()
        setup.device.stall_after_pages["c2h"] = 0
        setup.check_results(3, setup.driver.exchange)
        assert setup.driver.counters.resets == 1


def test_xdma_transfers_block_signals(attach):
    with attach("alveo") as setup:
        setup.check_results(1)
        signals = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGALRM}
        assert [signals <= blocked for blocked in setup.device.blocked_signals] == [True, True]
        assert not signals & signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_xdma_rejects_a_missing_or_foreign_device(build_design, tmp_path, monkeypatch):
    monkeypatch.setattr(xdma_transport, "MODULE_DIRECTORY", tmp_path / "module")
    manifest = read_manifest(build_design("alveo"))
    with pytest.raises(HwgenError, match=r"device_c2h_0.*load the xdma driver"):
        xdma_transport.XdmaTransport(manifest, tmp_path / "device")
    (tmp_path / "module").mkdir()
    with pytest.raises(HwgenError, match="Linux's DMA engine driver"):
        xdma_transport.XdmaTransport(manifest, tmp_path / "device")
    for node in ("c2h_0", "h2c_0", "user"):
        (tmp_path / f"device_{node}").write_bytes(b"\xff" * 4096)
    with pytest.raises(DeviceError, match="0xffffffff"):
        xdma_transport.XdmaTransport(manifest, tmp_path / "device")
    with (tmp_path / "device_c2h_0").open("rb") as node:
        xdma_transport.lock_node(node)
        with pytest.raises(HwgenError, match="stop the program"):
            xdma_transport.XdmaTransport(manifest, tmp_path / "device")
    assert (tmp_path / "device_user").read_bytes() == b"\xff" * 4096


@pytest.mark.parametrize("name", ["f2", "slow-f2"])
def test_no_f2_access_waits_for_a_stalled_core(attach, name):
    with attach(name) as setup:
        setup.device.stall_results(True)
        with pytest.raises(DeviceTimeout, match="no progress"):
            setup.link.exchange(setup.draw_samples(600))
        accepted_count = setup.link.read_register(Register.SAMPLES_IN)
        setup.device.sleep(20e-6)
        assert 0 < accepted_count == setup.link.read_register(Register.SAMPLES_IN) < 100
        beats = setup.device.read_pcis(1 << 36, beats=8, count=32)
        assert beats == [(f2.HOST_ID, beat == 7, 0) for beat in range(8)] * 32
        setup.device.write_pcis([(1 << 30, bytes(512)), (0, bytes(512))] * 16)
        setup.link.write_registers(np.full(64, Register.MEMORY_COMMAND), np.full(64, 2))
        setup.device.stall_results(False)
        setup.link.reset()
        setup.check_results(20)
        assert setup.device.max_access_seconds < setup.device.TIMEOUT_SECONDS
        assert setup.device.bench.handshake_violations == 0


def test_f2_rings_fill_and_wrap_with_no_bar_read(attach, monkeypatch):
    with attach("f2") as setup:
        wire = setup.driver.manifest.wire
        ring_capacity = RESULT_RING_BYTES // wire.result_bytes
        receive, reads = setup.link._read_ring, setup.device.register_reads
        full_counts = []

        def receive_late(lines):
            """Read nothing until the device has stalled on a full ring."""
            if not full_counts and setup.link._report[1] == RESULT_RING_BYTES // 64:
                setup.device.sleep(50e-6)
                full_counts.append(setup.link._report[1])
            return receive(lines) if full_counts else 0

        monkeypatch.setattr(setup.link, "_read_ring", receive_late)
        setup.link.timeout = 1e-3
        setup.check_results(ring_capacity + SAMPLE_RING_BYTES // wire.sample_bytes + 100)
        assert full_counts == [RESULT_RING_BYTES // 64]
        assert setup.device.register_reads == reads


def test_f2_stops_after_a_failed_write_and_after_close(attach):
    with attach("f2") as setup:
        setup.device.write_errors = 1
        with pytest.raises(DeviceTimeout):
            setup.link.exchange(setup.draw_samples(50))
        setup.link.reset()
        setup.check_results(5)
        setup.link._write_ring(setup.draw_samples(50).reshape(-1, 64))
        setup.driver.close()
        setup.device.sleep(1e-6)
        writes = setup.device.host_writes
        setup.device.sleep(50e-6)
        assert setup.device.host_writes == writes


def test_f2_rejects_memory_that_the_device_cannot_use(build_design, tmp_path):
    with f2.attach_device(build_design("f2"), tmp_path) as (device, connect):
        frames = device.frames
        for device.frames, cause in ((0 * frames, "as root"), (frames[::-1], "hugetlbfs")):
            with pytest.raises(HwgenError, match=cause):
                connect()
        assert device.host_writes == 0
        device.frames, device.write_errors = frames, 1
        with pytest.raises(DeviceError, match="cannot write to host memory"):
            connect()


def test_f2_slots_follow_the_management_functions(tmp_path, monkeypatch):
    monkeypatch.setattr(f2_transport, "PCI_DEVICES", tmp_path)
    with pytest.raises(HwgenError, match="no F2 FPGA"):
        f2_transport.find_device("0")
    f2.write_sysfs(tmp_path)
    assert f2_transport.find_device("1").name == "0000:9f:00.0"
    assert f2_transport.find_device("0000:9F:00.0").name == "0000:9f:00.0"
    with pytest.raises(HwgenError, match=r"slots are 0 \(0000:34:00.0\), 1"):
        f2_transport.find_device("2")


def test_f2_xdma_shell_never_accepts_reordered_samples(attach):
    with attach("f2-xdma") as setup:
        setup.device.reorder_writes = True
        with pytest.raises(DeviceTimeout):
            setup.link.exchange(setup.draw_samples(20))
        setup.device.reorder_writes = False
        setup.link.reset()
        setup.check_results(20)
        setup.device.bench.push("pcis_ar", [(f2.HOST_ID, 0x2000, 0, 6, 1)])
        [beat] = setup.device.wait_for_responses("pcis_r", 1, setup.device.bench.cycle)
        assert beat[:-1] == (f2.HOST_ID, 1, 0)
        assert setup.device.bench.handshake_violations == 0


@pytest.mark.parametrize("channel", [zynq.MM2S, zynq.S2MM])
@pytest.mark.parametrize(("status", "cause"), [(0, "did not"), (zynq.SLAVE_ERROR, "status 0x20")])
def test_zynq_recovers_from_a_stalled_or_failed_transfer(attach, channel, status, cause):
    with attach("kv260") as setup:
        setup.device.failures[channel] = status
        with pytest.raises(DeviceError if status else DeviceTimeout, match=cause):
            setup.link.exchange(setup.draw_samples(2))
        setup.link.reset()
        setup.check_results(3)


def test_zynq_reconnects_and_guards_its_socket(attach, build_design, tmp_path):
    with attach("kv260") as setup:
        setup.link.close()
        setup.check_results(2, setup.driver.exchange)
        assert setup.driver.counters.resets == 1
        with pytest.raises(DeviceError, match="not a register"):
            setup.link.write_registers(
                np.array([shells.ShellRegister.MEMORY_BASE_PAGE]), np.array([1])
            )
        with pytest.raises(OSError, match="another agent"):
            setup.device.agent.open_listener(setup.device.path, None)
        assert setup.device.path.stat().st_mode & 0o777 == 0o660
    with pytest.raises(DeviceError, match="start the build's agent"):
        setup.connect()


@pytest.mark.parametrize("baud_error", [0.0, -0.025, 0.025])
def test_serial_results_match_the_reference(attach, baud_error):
    with attach("serial", baud_error=baud_error) as setup:
        for count in (1, 6, 2):
            setup.check_results(count, setup.driver.exchange)
        setup.link.write_registers(np.full(150, Register.CONTROL), np.arange(150) // 149)
        assert setup.link.read_register(Register.SAMPLES_OUT) == 0
        assert setup.driver.counters.resets == setup.device.bench.handshake_violations == 0


def test_serial_credits_keep_the_buffer_from_overflowing(attach, build_design):
    wire = read_manifest(build_design("serial")).wire
    # Results are longer than samples, so the device falls behind the host.
    assert wire.result_bytes > 3 * wire.sample_bytes
    with attach("serial") as setup:
        setup.check_results(3200 // wire.sample_bytes)


@pytest.mark.parametrize("direction", ["to_device", "from_device"])
@pytest.mark.parametrize("index", [1, 30])
@pytest.mark.parametrize(
    "transform",
    [lambda byte: bytes([byte ^ 4]), lambda byte: b"", lambda byte: bytes([byte, byte])],
    ids=["flipped", "lost", "doubled"],
)
def test_serial_corruption_is_never_returned_as_a_result(attach, direction, index, transform):
    with attach("serial") as setup:
        setup.device.corruptions[direction], setup.link.port.timeout = (index, transform), 0.3
        with pytest.raises(DeviceError):
            setup.link.exchange(setup.draw_samples(2))
        setup.link.port.timeout = 60
        setup.link.reset()
        setup.check_results(2)


def test_serial_port_failures_are_clear(attach, build_design, tmp_path):
    with pytest.raises(HwgenError, match="ttyNone: No such file"):
        UartTransport(read_manifest(build_design("serial")), tmp_path / "ttyNone")
    with pytest.raises(HwgenError, match="no serial link"):
        UartTransport(read_manifest(build_design("alveo")), tmp_path / "ttyNone")
    with attach("serial") as setup:
        setup.device.disconnect()
        for call in (lambda: setup.link.exchange(setup.draw_samples(1)), setup.link.reset):
            with pytest.raises(DeviceError, match="check the cable"):
                call()
