"""Board records: the planner's resource budget, and the settings of each type of project."""

import json
import tomllib
from importlib import resources
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, StringConstraints, model_validator

from hwgen.hardware.boards.clocks import find_ecp5_pll_dividers, find_mmcm_dividers
from hwgen_common.errors import HwgenError, wrap_validation_errors
from hwgen_common.formats.records import Identifier, Record, Resources
from hwgen_common.formats.versioning import Document, VersionedFormat

BOARD_FILE = "board.json"
MAX_FILE_BYTES = 1 << 16
_BOARD_FORMAT = VersionedFormat()
# With a slower core, a queue of register writes could exceed the 8 µs timeout of F2's shell.
MIN_CORE_MHZ = 50

# These are written into Tcl, constraints and Makefiles, where other characters have a meaning.
Token = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_./-]*$", max_length=64)]
UpperToken = Annotated[Token, StringConstraints(to_upper=True)]
LowerToken = Annotated[Token, StringConstraints(to_lower=True)]
SiteRange = Annotated[str, StringConstraints(pattern=r"^[A-Z0-9]+_X\d+Y\d+(:[A-Z0-9]+_X\d+Y\d+)?$")]
Megahertz = Annotated[float, Field(ge=5, le=800, strict=True)]
PositiveInteger = Annotated[int, Field(gt=0, strict=True)]


def _check_budget(budget: Resources) -> Resources:
    if min(budget.luts, budget.ffs) < 1 or min(budget.model_dump().values()) < 0:
        raise ValueError(f"luts and ffs must be above 0, and no count negative: {budget}")
    return budget


Budget = Annotated[Resources, AfterValidator(_check_budget)]


class Slr(Record):
    """One die (super logic region). Its number is its index in `Board.slrs`."""

    budget: Budget
    ranges: tuple[SiteRange, ...] = ()  # of its pblock; empty means the whole die


class ExternalMemory(Record):
    """DDR memory that the board's project connects to the core's AXI4 read master."""

    data_bits: Literal[128, 512]
    size_mb: PositiveInteger
    bytes_per_second: Annotated[float, Field(gt=0)]  # sustained reads, estimated
    slr: Annotated[int, Field(ge=0)] = 0


class Board(Record):
    """The bare core. Subclasses add a shell and a project to it."""

    max_bus_bits: ClassVar[int] = 512
    record_alignment: ClassVar[int] = 4  # bytes
    inline_memories: ClassVar[bool] = False

    kind: str = "core"
    name: Annotated[str, StringConstraints(pattern=r"^[^\x00-\x1f]+$", max_length=255)]
    family: Literal["xcup", "xc7", "ecp5"]
    clock_mhz: Megahertz  # of the core
    budget: Budget | None = None  # for the core, after the shell and a routing margin
    slrs: tuple[Slr, ...] = ()  # empty for a part with one die
    shell_slr: Annotated[int, Field(ge=0)] = 0  # the die of the core's stream and register ports
    slr_crossing_wires: PositiveInteger = 5_000  # budget of each boundary between two dies
    external_memory: ExternalMemory | None = None

    @property
    def link_bytes_per_second(self) -> float | None:
        """The estimated host-to-device bandwidth."""
        return None

    @property
    def serial_baud(self) -> int | None:
        return None

    def get_project_directory(self, prefix: str) -> str:
        """The path of the board's project, relative to the build directory."""
        return self.kind

    @model_validator(mode="after")
    def _check_slr_indices(self) -> Self:
        memory_slr = self.external_memory.slr if self.external_memory else 0
        for name, index in (("shell_slr", self.shell_slr), ("external_memory.slr", memory_slr)):
            if self.slrs and index >= len(self.slrs):
                raise ValueError(f"{name}={index}, but slrs has {len(self.slrs)} entries")
        return self


class VivadoBoard(Board):
    """The core runs on the link's clock, or on a slower clock that an MMCM derives from it."""

    record_alignment = 64

    family: Literal["xcup", "xc7"]
    budget: Budget

    @property
    def link_mhz(self) -> int:
        return 250

    @property
    def link_bits(self) -> int:
        raise NotImplementedError

    @property
    def has_core_clock(self) -> bool:
        return self.clock_mhz != self.link_mhz

    @model_validator(mode="after")
    def _check_clock(self) -> Self:
        if not MIN_CORE_MHZ <= self.clock_mhz <= self.link_mhz:
            raise ValueError(
                f"clock_mhz={self.clock_mhz:g} must be from {MIN_CORE_MHZ} to the link's "
                f"{self.link_mhz}"
            )
        find_mmcm_dividers(self.link_mhz, self.clock_mhz)
        return self

    @model_validator(mode="after")
    def _check_external_memory(self) -> Self:
        if self.external_memory and self.external_memory.data_bits != self.link_bits:
            raise ValueError(
                f"external_memory.data_bits={self.external_memory.data_bits} must equal the "
                f"link's width of {self.link_bits}"
            )
        return self


class F2Board(VivadoBoard):
    inline_memories = True  # AWS's scripts copy only HDL files

    family: Literal["xcup"] = "xcup"
    shell: Literal["small", "xdma"] = "small"

    @property
    def link_bits(self) -> int:
        return 512

    @property
    def link_bytes_per_second(self) -> float:
        # Write-combined stores as one F2 user measured them, or 75 % of PCIe 4.0 x8.
        return 2.5e9 if self.shell == "small" else 12e9

    def get_project_directory(self, prefix: str) -> str:
        return f"cl_{prefix}"  # AWS's scripts require the top module's name


class ZynqBoard(VivadoBoard):
    """A Zynq UltraScale+ board. An AXI DMA engine connects the core to the processor's memory."""

    max_bus_bits = 128

    family: Literal["xcup"] = "xcup"
    part: LowerToken
    board_file: LowerToken  # the name of AMD's board file, which holds the processor's settings

    @property
    def link_bits(self) -> int:
        return 128

    @property
    def link_bytes_per_second(self) -> float:
        return self.link_bits / 8 * self.link_mhz * 1e6 * 0.75


class Pin(Record):
    site: UpperToken
    standard: UpperToken


class BoardPins(Record):
    held_low: dict[Identifier, Pin] = Field(default_factory=dict)
    held_high: dict[Identifier, Pin] = Field(default_factory=dict)

    def list_constant_pins(self) -> list[tuple[str, Pin, int]]:
        """Return the port name, the pin and the level of each constant output."""
        levels = enumerate((self.held_low, self.held_high))
        return [(f"pin_{name}", pin, level) for level, pins in levels for name, pin in pins.items()]


class XdmaPins(BoardPins):
    refclk_p: UpperToken
    refclk_n: UpperToken
    perst_n: Pin


class Flash(Record):
    """The configuration flash, as Vivado's `write_cfgmem` and hardware manager describe it."""

    interface: Literal["SPIx1", "SPIx2", "SPIx4", "SPIx8"]
    size_mb: PositiveInteger
    address: Annotated[int, Field(ge=0, strict=True)] = 0
    part: LowerToken


class XdmaBoard(VivadoBoard):
    part: LowerToken
    generation: Literal[1, 2, 3]
    lanes: Literal[1, 2, 4, 8, 16]
    pins: XdmaPins
    transceivers: tuple[UpperToken, ...] = ()  # each lane's site, if not the IP's default
    ip: dict[Identifier, Token] = Field(default_factory=dict)  # CONFIG properties of the XDMA IP
    design: dict[UpperToken, Token] = Field(default_factory=dict)  # design and bitstream properties
    power_budget_watts: PositiveInteger | None = None
    flash: Flash | None = None

    @property
    def link_bits(self) -> int:
        return max(64, self._megabits_per_second // self.link_mhz)

    @property
    def link_mhz(self) -> int:
        max_bits_at_125_mhz = 128 if self.family == "xc7" else 64
        return 125 if self._megabits_per_second <= 125 * max_bits_at_125_mhz else 250

    @property
    def link_bytes_per_second(self) -> float:
        # Packet headers and descriptors use the remaining quarter.
        return self._megabits_per_second * 1e6 / 8 * 0.75

    @property
    def _megabits_per_second(self) -> int:
        return self.lanes * 1000 * 2**self.generation

    @model_validator(mode="after")
    def _check_link(self) -> Self:
        if self.family == "xc7" and (self.generation > 2 or self.lanes > 8):
            raise ValueError(
                f"generation={self.generation}, lanes={self.lanes}: the 7-series PCIe block "
                "supports at most generation 2 and 8 lanes"
            )
        if self.transceivers and self.family != "xc7":
            raise ValueError(f"transceivers is for xc7, not {self.family}; set ip.select_quad")
        if len(self.transceivers) not in (0, self.lanes):
            raise ValueError(f"transceivers needs a site for each of the {self.lanes} lanes")
        if self.external_memory and self.family != "xc7":
            raise ValueError(f"external_memory needs MIG, which is for xc7, not {self.family}")
        return self


class Ecp5Pins(BoardPins):
    clock: Pin
    rx: Pin  # input of the FPGA
    tx: Pin


class Ecp5Board(Board):
    max_bus_bits = 32

    family: Literal["ecp5"] = "ecp5"
    budget: Budget
    device: Annotated[LowerToken, StringConstraints(pattern=r"(?i)^(12k|(um-|um5g-)?(25|45|85)k)$")]
    package: UpperToken
    speed: Literal[6, 7, 8]
    oscillator_mhz: Megahertz
    baud: Annotated[int, Field(ge=9600, strict=True)]
    pins: Ecp5Pins
    external_memory: None = None

    @property
    def link_bytes_per_second(self) -> float:
        return self.baud / 10

    @property
    def serial_baud(self) -> int:
        return self.baud

    @property
    def cycles_per_bit(self) -> int:
        return round(self.clock_mhz * 1e6 / self.baud)

    @model_validator(mode="after")
    def _check_clock(self) -> Self:
        settings = f"baud={self.baud}, clock_mhz={self.clock_mhz:g}"
        if self.clock_mhz * 1e6 < 8 * self.baud:
            raise ValueError(f"{settings}: a serial bit needs at least 8 cycles; lower baud")
        if abs(self.cycles_per_bit * self.baud / (self.clock_mhz * 1e6) - 1) > 0.02:
            raise ValueError(
                f"{settings}: a serial bit must be within 2 % of a whole number of cycles"
            )
        find_ecp5_pll_dividers(self.oscillator_mhz, self.clock_mhz)
        return self


_BOARD_CLASSES: dict[str, type[Board]] = {
    "core": Board,
    "xdma": XdmaBoard,
    "f2": F2Board,
    "zynq": ZynqBoard,
    "ecp5": Ecp5Board,
}


def list_board_names() -> list[str]:
    files = resources.files("hwgen_boards").iterdir()
    return sorted(file.name.removesuffix(".toml") for file in files if file.name.endswith(".toml"))


def load_board(board: str | Path | Board) -> Board:
    """Return the built-in board of that name, or the board that a TOML file describes."""
    if isinstance(board, Board):
        return board
    with wrap_validation_errors(board):
        if isinstance(board, str) and board.lower() in list_board_names():
            return _parse_board(_read_built_in_fields(board.lower()))
        path = Path(board)
        if not path.is_file():
            raise HwgenError(
                f"board='{board}' is neither a TOML file nor one of {', '.join(list_board_names())}"
            )
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"a board file has at most {MAX_FILE_BYTES} bytes")
        return _parse_board(_parse_fields(path.stem, path.read_text("utf-8-sig")))


def write_board(build_directory: Path, board: Board) -> None:
    fields = {"format_version": _BOARD_FORMAT.version, **board.model_dump()}
    (build_directory / BOARD_FILE).write_text(json.dumps(fields, indent=2) + "\n")


def read_board(build_directory: Path) -> Board:
    """Return the board that `build_directory` was built for."""
    path = build_directory / BOARD_FILE
    if not path.is_file():
        raise HwgenError(f"{path} is missing; build again")
    fields = _BOARD_FORMAT.parse_document(path.read_bytes(), path)
    del fields["format_version"]
    with wrap_validation_errors(path):
        return _parse_board(fields)


def _parse_board(fields: Document) -> Board:
    kind = str(fields.get("kind")).lower()
    if kind not in _BOARD_CLASSES:
        raise ValueError(
            f"set kind to one of {', '.join(_BOARD_CLASSES)}, or extends to a built-in board"
        )
    return _BOARD_CLASSES[kind].model_validate(fields | {"kind": kind})


def _parse_fields(name: str, text: str) -> Document:
    fields = {"name": name} | tomllib.loads(text)
    if "extends" not in fields:
        return fields
    base_fields = _read_built_in_fields(str(fields.pop("extends")).lower())
    if fields.keys() & {"part", "generation", "lanes"}:  # these depend on the part and the link
        base_fields.pop("external_memory", None)
    if "part" in fields:
        base_fields.pop("slrs", None)
        base_fields.pop("ip", None)
    return _merge_fields(base_fields, fields)


def _read_built_in_fields(name: str) -> Document:
    if name not in list_board_names():
        raise ValueError(f"extends must be one of {', '.join(list_board_names())}, not {name!r}")
    file = resources.files("hwgen_boards") / f"{name}.toml"
    return _parse_fields(name, file.read_text("utf-8"))


def _merge_fields(base: Document, overrides: Document) -> Document:
    return base | {
        key: _merge_fields(base[key], value)
        if isinstance(value, dict) and isinstance(base.get(key), dict)
        else value
        for key, value in overrides.items()
    }
