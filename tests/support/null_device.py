"""A device that has the core's registers and memories, and computes nothing."""

import numpy as np

from hwgen_common.formats.contents import list_all_banks
from hwgen_common.formats.manifest import read_manifest
from hwgen_common.formats.registers import MAGIC, PROTOCOL_VERSION, Control, MemoryCommand, Register


class NullDevice:
    """The core's registers and memories, as its register map describes them. Results are zeros."""

    def __init__(self, build_directory):
        self.manifest = read_manifest(build_directory)
        self.closed = False
        self.stored_row_count = 0
        self.power_up()

    def power_up(self):
        manifest = self.manifest
        contents_hash = 0 if manifest.fault_masks == "ram" else int(manifest.contents_hash, 16)
        self.registers = {Register.MAGIC: MAGIC, Register.VERSION: PROTOCOL_VERSION}
        for low_offset, value in (
            (Register.STRUCTURE_LOW, int(manifest.structure_hash, 16)),
            (Register.CONTENTS_LOW, contents_hash),
        ):
            self.registers[low_offset + 4], self.registers[low_offset] = divmod(value, 2**32)
        banks = list_all_banks(manifest)
        self.banks = [np.zeros((bank.rows, -(-bank.width // 32)), np.uint32) for bank in banks]

    def read_register(self, offset):
        if offset == Register.CYCLES:
            self.registers[offset] = (self.registers.get(offset, 0) + (1 << 20)) % 2**32
        return self.registers.get(offset, 0)

    def write_registers(self, offsets, values):
        for offset, value in zip(offsets.tolist(), values.tolist(), strict=True):
            self.registers[offset] = value
            if offset == Register.MEMORY_COMMAND:
                self.execute_command(value)
            elif offset == Register.CONTROL and value & Control.CLEAR_ERRORS:
                self.registers[Register.STATUS] = 0

    def execute_command(self, command):
        """A self-test ends at once, with an empty log."""
        registers = self.registers
        if registers[Register.MEMORY_BANK] >= len(self.banks):  # assignments of spare rows
            return
        row = self.banks[registers[Register.MEMORY_BANK]][registers[Register.MEMORY_ROW]]
        offsets = range(Register.MEMORY_DATA, Register.MEMORY_DATA + 4 * len(row), 4)
        if command == MemoryCommand.STORE:
            row[:] = [registers[offset] for offset in offsets]
            self.stored_row_count += 1
        elif command == MemoryCommand.FETCH:
            registers.update(zip(offsets, row.tolist(), strict=True))
        registers[Register.MEMORY_ROW] += 1

    def exchange(self, samples):
        result_count = self.registers.get(Register.SAMPLES_OUT, 0) + len(samples)
        self.registers[Register.SAMPLES_OUT] = result_count
        return np.zeros((len(samples), self.manifest.wire.result_bytes), np.uint8)

    def reset(self):
        self.registers[Register.SAMPLES_OUT] = 0

    def close(self):
        self.closed = True
