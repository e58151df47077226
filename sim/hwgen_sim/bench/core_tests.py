"""cocotb tests of the core's streams, resets and registers. `run.py` runs them.

bench.json describes the design. stimulus.hex and expected.hex have one line per sample: its bytes
in bus order, the low byte of each beat first. Bits outside result_mask.hex are padding.
"""

import json
import logging
import random
from collections.abc import Awaitable, Iterator, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

import cocotb
from cocotb.clock import Clock
from cocotb.handle import LogicArrayObject, LogicObject
from cocotb.simtime import convert, get_sim_time
from cocotb.triggers import ClockCycles, with_timeout
from cocotbext.axi import (
    AxiLiteBus,
    AxiLiteMaster,
    AxiRamRead,
    AxiReadBus,
    AxiStreamBus,
    AxiStreamFrame,
    AxiStreamSink,
    AxiStreamSource,
)

DIRECTORY = Path(__file__).parent
BENCH = json.loads((DIRECTORY / "bench.json").read_text())
STIMULUS = list(map(bytes.fromhex, (DIRECTORY / "stimulus.hex").read_text().split()))
EXPECTED = list(map(bytes.fromhex, (DIRECTORY / "expected.hex").read_text().split()))
RESULT_MASK = int((DIRECTORY / "result_mask.hex").read_text(), 16)
PERIOD_NS = 10
REGISTER_TIMEOUT_CYCLES = 200
TIMEOUT_CYCLES = BENCH["timeout_cycles"]
MAXIMUM_SAMPLE = BENCH["samples"].index("all highest")
SHORT_SEQUENCE = (0, MAXIMUM_SAMPLE, len(STIMULUS) - 1)

Result = TypeVar("Result")


class CoreHandle(Protocol):
    """The members of the design's handle that the tests use directly."""

    _name: str
    clk: LogicObject
    rst: LogicObject
    s_axis_tdata: LogicArrayObject
    m_axis_tvalid: LogicObject


class CoreBench:
    """The design, with a clock and a model of the other end of each bus."""

    is_loaded = False  # the memories keep their contents between tests

    def __init__(self, dut: CoreHandle) -> None:
        logging.getLogger(f"cocotb.{dut._name}").setLevel(logging.ERROR)
        self.dut = dut
        timing = (dut.clk, dut.rst)
        self.source = AxiStreamSource(AxiStreamBus.from_prefix(dut, "s_axis"), *timing, byte_size=8)
        self.sink = AxiStreamSink(AxiStreamBus.from_prefix(dut, "m_axis"), *timing, byte_size=8)
        self.registers = AxiLiteMaster(AxiLiteBus.from_prefix(dut, "s_axil"), *timing)
        self.memory = None
        if BENCH["external_image"]:
            self.memory = AxiRamRead(AxiReadBus.from_prefix(dut, "m_axi"), *timing, size=2**32)
            self.memory.write(0, Path(BENCH["external_image"]).read_bytes())
        if not BENCH["requires_load"]:
            start_recording()
        Clock(dut.clk, PERIOD_NS, "ns").start(start_high=False)

    @classmethod
    async def start(cls, dut: CoreHandle) -> "CoreBench":
        core = cls(dut)
        await core.reset()
        return core

    async def reset(self, method: str = "pin") -> None:
        self.source.clear()
        if method == "pin":
            self.dut.rst.value = 1
            await ClockCycles(self.dut.clk, 4)
            self.dut.rst.value = 0
            await ClockCycles(self.dut.clk, 2)
            if BENCH["requires_load"]:
                await self.load_memories()
        else:
            await self.write_register("CONTROL", BENCH["commands"]["RESET"])
            self.sink.assert_reset()
        self.sink.clear()

    async def read_register(self, name: str, word: int = 0) -> int:
        offset = BENCH["registers"][name] + 4 * word
        return await wait_at_most(REGISTER_TIMEOUT_CYCLES, self.registers.read_dword(offset))

    async def write_register(self, name: str, value: int, word: int = 0) -> None:
        offset = BENCH["registers"][name] + 4 * word
        await wait_at_most(REGISTER_TIMEOUT_CYCLES, self.registers.write_dword(offset, value))

    async def load_memories(self) -> None:
        """The reset pin clears the contents hash, but not the memories."""
        if not CoreBench.is_loaded:
            for number, file_name in BENCH["loadable_banks"].items():
                await self.load_bank(int(number), Path(file_name).read_text().split())
            # A recurrent loop computes its first step right after a reset, with the old rows.
            reset = cocotb.start_soon(self.write_register("CONTROL", BENCH["commands"]["RESET"]))
            await ClockCycles(self.dut.clk, BENCH["reset_cycles"])
            start_recording()
            await reset
            CoreBench.is_loaded = True
        await self.write_register("CONTROL", BENCH["commands"]["CLEAR_ERRORS"])
        for name in ("CONTENTS_LOW", "CONTENTS_HIGH"):
            await self.write_register(name, BENCH["identity"][name])

    async def load_bank(self, bank: int, rows: list[str]) -> None:
        """Fill one bank, and read its last row back."""
        await self.write_register("MEMORY_BANK", bank)
        await self.write_register("MEMORY_ROW", 0)
        for row in rows:
            words = [int(row, 16) >> low & 0xFFFF_FFFF for low in range(0, 4 * len(row), 32)]
            for index, word in enumerate(words):
                await self.write_register("MEMORY_DATA", word, index)
            await self.write_register("MEMORY_COMMAND", BENCH["commands"]["STORE"])
        await self.write_register("MEMORY_DATA", words[0] ^ 1)
        await self.write_register("MEMORY_ROW", len(rows) - 1)
        await self.write_register("MEMORY_COMMAND", BENCH["commands"]["FETCH"])
        fetched = [await self.read_register("MEMORY_DATA", index) for index in range(len(words))]
        assert fetched == words, f"bank {bank} reads back {fetched}, expected {words}"

    def send_samples(self, samples: Sequence[int]) -> None:
        for sample in samples:
            self.source.send_nowait(STIMULUS[sample])

    async def receive_results(self, count: int) -> list[AxiStreamFrame]:
        return [await wait_at_most(2 * TIMEOUT_CYCLES, self.sink.recv()) for _ in range(count)]

    async def check_results(self, samples: Sequence[int], frames: list[AxiStreamFrame]) -> None:
        """Assert that `frames` are the results of `samples`, and that both streams are empty."""
        for sample, frame in zip(samples, frames, strict=True):
            name = f"sample {sample} ({BENCH['samples'][sample]})"
            result, expected = bytes(frame.tdata).hex(), EXPECTED[sample].hex()
            assert len(result) == len(expected), f"{name}: tlast after {len(frame.tdata)} bytes"
            differing_bits = (int(result, 16) ^ int(expected, 16)) & RESULT_MASK
            assert not differing_bits, f"{name} gave {result:.200}, expected {expected:.200}"
        await ClockCycles(self.dut.clk, 32)
        assert self.source.idle(), "the core left input unread"
        assert self.sink.empty() and self.sink.idle(), "the core sent more than the results"

    async def run_samples(self, samples: Sequence[int]) -> None:
        self.send_samples(samples)
        await self.check_results(samples, await self.receive_results(len(samples)))


def start_recording() -> None:
    """The probes that `hwgen verify` substitutes record from the time that this file exists."""
    Path(BENCH["recording_marker"]).touch()


async def wait_at_most(cycles: int, action: Awaitable[Result]) -> Result:
    return await with_timeout(action, cycles * PERIOD_NS, "ns")


def generate_pauses(probability: float, seed: int) -> Iterator[bool]:
    rng = random.Random(seed)
    while True:
        yield rng.random() < probability


@cocotb.test()
async def every_sample_at_full_rate(dut: CoreHandle) -> None:
    core = await CoreBench.start(dut)
    samples, start_time = range(len(STIMULUS)), get_sim_time()
    core.send_samples(samples)
    frames = await core.receive_results(len(samples))
    period = convert(PERIOD_NS, "ns", to="step")
    lines = (f"{bytes(f.tdata).hex()} {(f.sim_time_end - start_time) // period}\n" for f in frames)
    Path("results.txt").write_text("".join(lines))
    await core.check_results(samples, frames)
    assert await core.read_register("STATUS") == 0, "STATUS shows a memory or bus error"


@cocotb.test()
@cocotb.parametrize((("idles", "back_pressure"), [(0.7, 0.0), (0.0, 0.8), (0.3, 0.3)]))
async def random_stalls(dut: CoreHandle, idles: float, back_pressure: float) -> None:
    core = await CoreBench.start(dut)
    core.source.set_pause_generator(generate_pauses(idles, BENCH["seed"]))
    core.sink.set_pause_generator(generate_pauses(back_pressure, BENCH["seed"] + 1))
    if core.memory is not None:
        core.memory.r_channel.set_pause_generator(generate_pauses(idles, BENCH["seed"] + 2))
        core.memory.ar_channel.set_pause_generator(
            generate_pauses(back_pressure, BENCH["seed"] + 3)
        )
    await core.run_samples(SHORT_SEQUENCE)


@cocotb.test()
@cocotb.parametrize(method=["pin", "register"])
async def reset_in_mid_sample(dut: CoreHandle, method: str) -> None:
    core = await CoreBench.start(dut)
    sample, beat_bytes = STIMULUS[MAXIMUM_SAMPLE], len(dut.s_axis_tdata) // 8
    core.source.send_nowait(sample[: max(1, 3 * len(sample) // 4 // beat_bytes) * beat_bytes])
    await wait_at_most(TIMEOUT_CYCLES, core.source.wait())
    await ClockCycles(dut.clk, 1 + BENCH["cycles_per_sample"] // 2)
    await core.reset(method)
    await core.run_samples([0])
    assert await core.read_register("SAMPLES_OUT") == 1


@cocotb.test()
async def reset_while_the_output_is_held_back(dut: CoreHandle) -> None:
    core = await CoreBench.start(dut)
    core.sink.pause = True
    core.send_samples([MAXIMUM_SAMPLE] * 3)
    await wait_at_most(TIMEOUT_CYCLES, dut.m_axis_tvalid.rising_edge)
    await ClockCycles(dut.clk, BENCH["cycles_per_sample"])
    await core.reset()
    core.sink.pause = False
    await core.run_samples([0])


@cocotb.test()
async def registers(dut: CoreHandle) -> None:
    core = await CoreBench.start(dut)
    counters = ("STATUS", "SAMPLES_IN", "SAMPLES_OUT", "BUSY_CYCLES")
    assert [await core.read_register(name) for name in counters] == [0, 0, 0, 0]
    core.sink.pause = True
    core.send_samples([0])
    await wait_at_most(TIMEOUT_CYCLES, dut.m_axis_tvalid.rising_edge)
    # The registers respond although the streams are blocked.
    for name, value in BENCH["identity"].items():
        assert await core.read_register(name) == value, f"{name} is not {value:#x}"
    assert await core.read_register("STATUS") == BENCH["commands"]["BUSY"]
    core.sink.pause = False
    await core.check_results([0], await core.receive_results(1))
    *counts, busy_cycles = [await core.read_register(name) for name in counters]
    assert counts == [0, 1, 1] and busy_cycles > 0
    await core.reset("register")
    assert [await core.read_register(name) for name in counters] == [0, 0, 0, 0]
