"""CSV files as people save them, and CSV files that a spreadsheet can open safely."""

import csv
import io
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np

from hwgen.errors import HwgenError
from hwgen_common.files import write_atomically
from hwgen_host.inputs.csv_text import (
    COMMENT_PATTERN,
    HEADER_SEARCH_LINES,
    SEPARATORS,
    find_near_miss,
    normalise_column_name,
    parse_integer,
    read_csv_text,
)

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "'", "#")


@dataclass(frozen=True)
class CsvTable:
    """Trimmed cells by column. An optional column that the file lacks is all empty."""

    path: Path
    columns: dict[str, list[str]]
    lines: list[int]  # each row's line number

    def __len__(self) -> int:
        return len(self.lines)

    def iterate_rows(self) -> Iterator[dict[str, str]]:
        for cells in zip(*self.columns.values(), strict=True):
            yield dict(zip(self.columns, cells, strict=True))

    def raise_row_error(self, row: int, cause: str) -> NoReturn:
        raise HwgenError(f"{self.path}, line {self.lines[row]}: {cause}")

    def check_rows(self, is_invalid: np.ndarray, cause: str) -> None:
        if is_invalid.any():
            self.raise_row_error(int(is_invalid.argmax()), cause)

    def find_filled_cells(self, column: str) -> np.ndarray:
        return np.fromiter(map(bool, self.columns[column]), bool, len(self))

    def parse_integers(self, column: str, *, empty: int | None = None) -> np.ndarray:
        """The column as int64. Empty cells read as `empty`, or are refused."""
        cells = self.columns[column]
        numbers = {} if empty is None else {"": empty}
        for cell in dict.fromkeys(cells):
            if (number := parse_integer(cell)) is not None:
                numbers[cell] = number
            elif cell not in numbers:
                self.raise_row_error(
                    cells.index(cell), f"{column} must be an integer, not {cell!r}"
                )
        return np.fromiter(map(numbers.__getitem__, cells), np.int64, len(cells))


def read_table(
    path: str | Path,
    required: Collection[str],
    optional: Collection[str] = (),
    aliases: Mapping[str, str] | None = None,
) -> CsvTable:
    """Read the named columns, in any order and letter case, with any common separator.

    Column names are given in lower case with underscores. Lines above the header, empty rows,
    `#` comments, repeats of the header and other columns are skipped. But a column whose name
    is close to that of an absent optional one is refused: skipping it would change each row.
    """
    path = Path(path)
    text = read_csv_text(path)
    separator, header_index, header = _find_header(path, text, required, aliases or {})
    column_names = [*required, *optional]
    for name in column_names:
        if header.count(name) > 1:
            raise HwgenError(f"{path}, line {header_index + 1}: there are two {name} columns")
    other_names = [name for name in header if name and name not in column_names]
    for name in optional:
        if name not in header and (near_miss := find_near_miss(name, other_names)):
            raise HwgenError(
                f"{path}, line {header_index + 1}: the column {near_miss} is not read; "
                f"name it {name} if it means that, or else rename or remove it"
            )
    text.seek(0)
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
    for _ in range(header_index):
        text.readline()
    columns: dict[str, list[str]] = {name: [] for name in column_names}
    appenders = [
        (header.index(name), columns[name].append) for name in column_names if name in header
    ]
    lines, width = [], len(header)
    # Interning repeated cells keeps a large table small.
    cells = _CellCache()
    try:
        header_row = next(reader)
        for row in reader:
            joined = "".join(row).lstrip()
            if (
                not joined
                or (joined[0] == "#" and COMMENT_PATTERN.match(joined))
                or row == header_row
            ):
                continue
            if len(row) != width:
                if "".join(row[width:]).strip():
                    raise csv.Error(f"the row has {len(row)} cells, and the header {width}")
                row += [""] * (width - len(row))
            for index, append in appenders:
                append(cells[row[index]])
            lines.append(header_index + reader.line_num)
    except csv.Error as error:
        line = header_index + reader.line_num
        raise HwgenError(f"{path}, line {line}: {error}") from error
    columns = {name: values or [""] * len(lines) for name, values in columns.items()}
    return CsvTable(path, columns, lines)


def write_table(path: str | Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write CSV. Text that a spreadsheet would evaluate gets an apostrophe; None is empty."""
    with write_atomically(Path(path)) as temporary_path:
        with temporary_path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(
                [
                    f"'{c}" if isinstance(c, str) and c.startswith(_FORMULA_PREFIXES) else c
                    for c in row
                ]
                for row in itertools.chain([header], rows)
            )


class _CellCache(dict[str, str]):
    def __missing__(self, cell: str) -> str:
        text = cell.strip()
        self[cell] = text[1:] if text[:1] == "'" and text.startswith(_FORMULA_PREFIXES, 1) else text
        return self[cell]


def _find_header(
    path: Path, text: io.StringIO, required: Collection[str], aliases: Mapping[str, str]
) -> tuple[str, int, list[str]]:
    """The separator, the number of lines above the header, and the column names."""
    fewest_missing = list(required)
    for header_index, line in enumerate(itertools.islice(text, HEADER_SEARCH_LINES)):
        for separator in SEPARATORS:
            truncated_line = line[: csv.field_size_limit()]
            cells = next(csv.reader([truncated_line], delimiter=separator, skipinitialspace=True))
            names = [normalise_column_name(cell) for cell in cells]
            names = [aliases.get(name, name) for name in names]
            missing = [name for name in required if name not in names]
            if not missing:
                return separator, header_index, names
            fewest_missing = min(fewest_missing, missing, key=len)
    raise HwgenError(
        f"{path} has no {fewest_missing[0]} column; its header must name {', '.join(required)}"
    )
