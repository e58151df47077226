"""The core's AXI4-Lite register map. The gateware, the driver and the C header all read it."""

from enum import IntEnum, IntFlag

MAGIC = 0x4E45_4748  # "HGEN" in little-endian ASCII
# Added registers do not change the version: a core that lacks one reads 0 at its offset.
PROTOCOL_VERSION = 1

# The core decodes this many address bits; a shell keeps its own registers above them.
ADDRESS_BITS = 8

# One row of a memory bank: three 72-bit RAM blocks side by side, transferred as seven words.
ROW_BITS = 216
ROW_WORDS = 7

# Only MemoryCommand.TEST reaches the banks from here on. Those of the FIFOs come first.
FIRST_FIFO_BANK = 1 << 18
# An external bank is one column of ROW_BITS in a page of this many beats. The column's index is in
# the low bits of the bank's number, below the page's.
FIRST_EXTERNAL_BANK = 1 << 19
EXTERNAL_PAGE_BEATS = 4096
EXTERNAL_COLUMN_BITS = 3

# The bit of TEST_LOG_ROW that is set if the failed read expected ones.
EXPECTED_ONES_BIT = 31


class Register(IntEnum):
    """Byte offsets of the 32-bit registers. No read has a side effect; other offsets read 0."""

    MAGIC = 0x00
    VERSION = 0x04
    STRUCTURE_LOW = 0x08
    STRUCTURE_HIGH = 0x0C
    # Constant, unless the host loads memories: then 0 at power-up, and written after a load.
    # Memory checks and external reads are disabled while it is 0.
    CONTENTS_LOW = 0x10
    CONTENTS_HIGH = 0x14
    CONTROL = 0x18
    STATUS = 0x1C
    # These counters wrap, and a reset clears them.
    SAMPLES_IN = 0x20
    SAMPLES_OUT = 0x24
    BUSY_CYCLES = 0x28
    CYCLES = 0x2C  # free-running; in designs with protection or a self-test
    # Designs with loadable memories or sequence state only. Use them while the core is idle.
    MEMORY_BANK = 0x30
    MEMORY_ROW = 0x34
    MEMORY_COMMAND = 0x38
    MEMORY_DATA = 0x40  # ROW_WORDS words, the low one first
    # Protected designs only. The counters count the cycles on which any memory reported an error.
    CORRECTED_ERRORS = 0x60
    UNCORRECTED_ERRORS = 0x64
    ERROR_ENGINES = 0x68  # bit n % 32 is set after an uncorrected error in engine n
    # Designs with a self-test only: the oldest failed read, while Status.TEST_LOG_VALID is set.
    TEST_LOG_ROW = 0x6C
    TEST_LOG_DATA = 0x80  # ROW_WORDS words, the low one first


class Control(IntFlag):
    # Drops every sample in flight and keeps the memories. Complete when the write is answered.
    RESET = 1
    # Clears the error bits of STATUS and the three error registers, which RESET keeps.
    CLEAR_ERRORS = 2


class Status(IntFlag):
    BUSY = 1  # a sample has begun whose result has not left
    MEMORY_ERROR = 2  # an error was not corrected, so results since CLEAR_ERRORS may be wrong
    BUS_ERROR = 4  # a read of external memory failed; MEMORY_ERROR is set too
    TEST_BUSY = 8
    TEST_LOG_VALID = 16


class MemoryCommand(IntEnum):
    """STORE and FETCH are complete when their write is answered, and add one to MEMORY_ROW."""

    STORE = 1  # MEMORY_DATA to the row
    FETCH = 2  # the row to MEMORY_DATA
    # Starts a March test of rows 0 to MEMORY_ROW. MEMORY_DATA has a one for each column.
    # The rows of an external bank are only read, and compared with MEMORY_DATA.
    TEST = 3
    NEXT_LOG_ENTRY = 4
