"""A CSV file with one sample per row: feature columns, and optionally labels and a split."""

import csv
import io
import itertools
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np

from hwgen_common.errors import HwgenError
from hwgen_host.inputs.csv_text import (
    COMMENT_PATTERN,
    HEADER_SEARCH_LINES,
    SEPARATORS,
    find_near_miss,
    is_number,
    normalise_column_name,
    parse_integer,
    parse_number,
    read_csv_text,
)

TABLE_SUFFIXES = (".csv", ".tsv")

_LABEL_NAMES = ("label", "labels", "class", "target")
_SPLIT_NAME = "split"
_TEST_SPLITS = ("test", "val", "valid", "validation")
# A row number is no feature: in a file sorted by class, it would reveal the label.
_INDEX_NAMES = ("", "id", "index", "unnamed_0")
_COMMENT_NAMES = ("note", "notes", "comment", "comments", "remark", "remarks", "description")
_MISSING_LABELS = ("", "?", "nan", "null", "n/a", "#n/a")
_SUMMARY_LABELS = ("total", "totals", "grand total", "subtotal")
_CHUNK_CELLS = 1 << 18
# Spreadsheets write it in the locales whose point groups thousands.
_DECIMAL_COMMA_SEPARATOR = ";"

_Row = tuple[int, list[str]]  # the line number, and the cells


@dataclass(frozen=True, eq=False)
class FeatureTable:
    """`features` is float64 [sample, feature]. `is_test` is the `split` column, if there is one."""

    features: np.ndarray
    feature_names: tuple[str, ...] | None
    labels: np.ndarray | None
    label_names: tuple[str, ...] | None
    is_test: np.ndarray | None


def read_feature_table(
    path: Path,
    *,
    feature_names: Sequence[str] | None = None,
    label_names: Sequence[str] = (),
    default_label_names: Sequence[str] = (),
    ignored_names: Sequence[str] = (),
    needs_labels: bool = True,
) -> FeatureTable:
    """Read a table. A model's `feature_names` select and order the feature columns, and its
    `default_label_names` are the labels if the file has them and `label_names` is empty.

    In a file without a header, the columns are named 1, 2, 3 and so on.
    """
    table = _Table(path)
    ignored = [table.find_column(name) for name in ignored_names]
    split_columns = [index for index, name in enumerate(table.names) if name == _SPLIT_NAME]
    features = None
    if feature_names is not None and table.has_header:
        features = [table.find_column(name) for name in feature_names]
    remaining = [
        index
        for index, name in enumerate(table.names)
        if index not in {*ignored, *split_columns, *(features or ())} and name not in _INDEX_NAMES
    ]
    remaining = [
        index
        for index in remaining
        if table.names[index] not in _COMMENT_NAMES or not table.is_text_column(index)
    ]
    if not label_names and set(default_label_names) <= set(table.names):
        label_names = default_label_names
    labels = [table.find_column(name) for name in label_names]
    labels = labels or _find_label_columns(table, remaining, needs_labels, features is not None)
    if features is None:
        features = [index for index in remaining if index not in labels]
    if not features:
        raise HwgenError(f"{path} has no feature column")
    split_columns = [index for index in split_columns if index not in {*ignored, *features}]
    return FeatureTable(
        table.read_numbers(features),
        tuple(table.names[index] for index in features) if table.has_header else None,
        _read_labels(table, labels) if labels else None,
        tuple(table.names[index] for index in labels) if table.has_header else None,
        _read_split(table, split_columns[0]) if split_columns else None,
    )


class _Table:
    """The layout of a CSV file. Each read parses the text again, so cells are never all held."""

    def __init__(self, path: Path) -> None:
        self.path, self._text = path, read_csv_text(path)
        self._separator = _choose_separator(self._text)
        rows = list(itertools.islice(self._parse_rows(), HEADER_SEARCH_LINES))
        widths = Counter(_count_cells(cells) for _, cells in rows)
        width = max(widths, key=lambda count: (widths[count], count), default=0)
        # A title above the header has fewer cells. pandas leaves the index column unnamed.
        rows = list(itertools.dropwhile(lambda row: _count_cells(row[1]) < width, rows))
        self.has_header = bool(rows) and _is_header(rows[0][1], rows[1:])
        if len(rows) <= self.has_header:
            raise HwgenError(f"{path} has no data rows")
        self._first_line, first_cells = rows[0]
        self.first_rows = [cells for _, cells in rows[self.has_header :]]
        self._header = first_cells if self.has_header else None
        self.names = [
            normalise_column_name(cell) if self.has_header else str(index + 1)
            for index, cell in enumerate(first_cells[: _count_cells(first_cells)])
        ]
        # Names that differ only in punctuation, such as "Na+" and "Na", stay distinct.
        counts = Counter(self.names)
        for index, name in enumerate(self.names):
            if counts[name] > 1 or (not name and index):
                self.names[index] = first_cells[index].strip().lower() or f"column_{index + 1}"
        if duplicates := [name for name, count in Counter(self.names).items() if count > 1]:
            self.raise_error(self._first_line, f"there are two {duplicates[0]} columns")

    def raise_error(self, line: int, cause: str) -> NoReturn:
        raise HwgenError(f"{self.path}, line {line}: {cause}")

    def find_column(self, name: str) -> int:
        for candidate in (name.lower(), normalise_column_name(name)):
            if candidate in self.names:
                return self.names.index(candidate)
        near_miss = find_near_miss(normalise_column_name(name), filter(None, self.names))
        hint = f"rename {near_miss} if it is that one" if near_miss else self.describe_columns()
        raise HwgenError(f"{self.path} has no {name} column; {hint}")

    def describe_columns(self) -> str:
        shown = self.names if len(self.names) <= 12 else [*self.names[:8], "...", *self.names[-3:]]
        return f"its columns are {', '.join(shown)}"

    def is_text_column(self, index: int) -> bool:
        return not any(is_number(cell) for row in self.first_rows for cell in row[index:][:1])

    def iterate_rows(self) -> Iterator[_Row]:
        width = len(self.names)
        for line, cells in self._parse_rows():
            if line < self._first_line or cells == self._header:
                continue
            if len(cells) < width or "".join(cells[width:]).strip():
                self.raise_error(line, f"the row has {len(cells)} cells, not {width}")
            yield line, cells

    def read_column(self, index: int) -> dict[int, str]:
        """The column's trimmed cells, by line number."""
        return {line: " ".join(cells[index].split()) for line, cells in self.iterate_rows()}

    def read_numbers(self, columns: list[int]) -> np.ndarray:
        if (
            self._separator == _DECIMAL_COMMA_SEPARATOR
            and self._choose_decimal_mark(columns) == ","
        ):
            return self._read_formatted_numbers(columns)
        rows = ([cells[index] for index in columns] for _, cells in self.iterate_rows())
        chunks = []
        try:
            while chunk := list(itertools.islice(rows, max(1, _CHUNK_CELLS // len(columns)))):
                chunks.append(np.array(chunk, np.float64))
            if np.isfinite(values := np.concatenate(chunks)).all():
                return values
        except ValueError:
            pass
        return self._read_formatted_numbers(columns)

    def _read_formatted_numbers(self, columns: list[int]) -> np.ndarray:
        """Numbers with a decimal comma or digit grouping, and the error for any other cell."""
        decimal_mark = self._choose_decimal_mark(columns)
        rows = []
        for line, cells in self.iterate_rows():
            numbers = np.array([parse_number(cells[i], decimal_mark) for i in columns], np.float64)
            if not np.isfinite(numbers).all():
                index = columns[int(np.isfinite(numbers).argmin())]
                self.raise_error(
                    line,
                    f"{self.names[index]} must be a number, not {cells[index].strip()!r}; correct "
                    f"the cell, or leave out the column with :ignore={self.names[index]}",
                )
            rows.append(numbers)
        return np.stack(rows)

    def _choose_decimal_mark(self, columns: list[int]) -> str:
        """The mark of the first cell that only one mark can parse."""
        ambiguous = None
        doubtful_marks = {",", "."} if self._separator == _DECIMAL_COMMA_SEPARATOR else {","}
        for line, cells in self.iterate_rows():
            for cell in (cells[index] for index in columns if not cells[index].isdecimal()):
                with_point, with_comma = parse_number(cell, "."), parse_number(cell, ",")
                if (with_point is None) != (with_comma is None):
                    return "," if with_point is None else "."
                if with_point != with_comma and doubtful_marks & set(cell):
                    ambiguous = ambiguous or (line, cell.strip())
        if ambiguous:
            self.raise_error(
                ambiguous[0],
                f"the mark in {ambiguous[1]!r} may be a decimal mark or group thousands; write the "
                "numbers with a decimal point and no grouping, and separate them with commas",
            )
        return "."

    def _parse_rows(self) -> Iterator[_Row]:
        self._text.seek(0)
        reader = csv.reader(self._text, delimiter=self._separator, skipinitialspace=True)
        try:
            for cells in reader:
                text = "".join(cells).lstrip()
                if text and not COMMENT_PATTERN.match(text):
                    yield reader.line_num, cells
        except csv.Error as error:
            self.raise_error(reader.line_num, str(error))


def _count_cells(cells: list[str]) -> int:
    """The number of cells up to the last one that is not empty."""
    return next((index + 1 for index in reversed(range(len(cells))) if cells[index].strip()), 0)


def _choose_separator(text: io.StringIO) -> str:
    """The separator that splits the most lines into one number of cells."""
    lines = [line for line in itertools.islice(text, HEADER_SEARCH_LINES) if line.strip()]

    def count_regular_lines(separator: str) -> int:
        reader = csv.reader((line[: csv.field_size_limit()] for line in lines), delimiter=separator)
        try:
            widths = Counter(len(cells) for cells in reader if len(cells) > 1)
        except csv.Error:
            return 0
        return max(widths.values(), default=0)

    return max(SEPARATORS, key=count_regular_lines)


def _is_header(cells: list[str], later_rows: list[_Row]) -> bool:
    names = list(map(normalise_column_name, cells))
    if set(names) & set(_LABEL_NAMES) or not any(map(is_number, cells)):
        return True
    # pandas names columns 0, 1, 2 by default.
    if len(names) > 3 and all(str(index) == name for index, name in enumerate(names)):
        return True
    pairs = zip(cells, later_rows[0][1] if later_rows else [], strict=False)
    return any(cell.strip() and not is_number(cell) and is_number(below) for cell, below in pairs)


def _find_label_columns(
    table: _Table, candidates: list[int], needs_labels: bool, features_are_known: bool
) -> list[int]:
    named = [index for index in candidates if table.names[index] in _LABEL_NAMES]
    text = [index for index in candidates if table.is_text_column(index)]
    matches = named
    if not matches and len(text) == 1 and text[0] in (candidates[0], candidates[-1]):
        # Where labels are optional, a text column under another name may be a sample's name.
        matches = text if needs_labels or not features_are_known else []
    if not matches and not {"x", "z"} & set(table.names):
        matches = [index for index in candidates if table.names[index] == "y"]
    if not matches and needs_labels and features_are_known:
        matches = candidates
    if len(matches) != 1 and (needs_labels or matches):
        raise HwgenError(
            f"{table.path} has no single column named label, class or target; name it as in "
            f"{table.path.name}:label={table.names[-1]} ({table.describe_columns()})"
        )
    return matches


def _read_labels(table: _Table, columns: list[int]) -> np.ndarray:
    """int64 or string classes, or float64 regression targets."""
    if len(columns) > 1:
        return table.read_numbers(columns)
    cells, name = table.read_column(columns[0]), table.names[columns[0]]
    first_lines = {cell: line for line, cell in reversed(cells.items())}
    for cell, line in first_lines.items():
        if cell.lower() in _MISSING_LABELS:
            table.raise_error(line, f"{name} is missing ({cell!r}); remove the row")
    integers = {cell: parse_integer(cell) for cell in first_lines}
    if None not in integers.values():
        return np.array([integers[cell] for cell in cells.values()], np.int64)
    numbers = {cell for cell in first_lines if is_number(cell) and not cell.isalpha()}
    # A few words among numbers are errors; digits among letters are classes.
    if sum(cell in numbers for cell in cells.values()) > 0.9 * len(cells):
        return table.read_numbers(columns)[:, 0]
    spellings: dict[str, str] = {}
    for cell, line in sorted(first_lines.items(), key=lambda item: item[1]):
        if cell.lower() in _SUMMARY_LABELS and list(cells.values()).count(cell) == 1:
            table.raise_error(line, f"{cell!r} looks like a summary, not a sample; remove the row")
        spelling = spellings.setdefault(
            unicodedata.normalize("NFKC", cell).lower().rstrip("."), cell
        )
        # Single letters are classes of their own in character recognition.
        if spelling != cell and len(cell) > 1:
            table.raise_error(line, f"{name} has both {spelling!r} and {cell!r}; use one spelling")
    return np.array(list(cells.values()))


def _read_split(table: _Table, column: int) -> np.ndarray:
    cells = table.read_column(column)
    for line, cell in cells.items():
        if cell.lower() not in ("train", *_TEST_SPLITS):
            table.raise_error(line, f"split must be train or test, not {cell!r}")
    splits = np.array([cell.lower() for cell in cells.values()])
    # Beside a test split, validation rows are further training data.
    return splits == "test" if "test" in splits else splits != "train"
