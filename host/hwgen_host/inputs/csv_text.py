"""The text, column names and numbers of a CSV file, as people and spreadsheets save them."""

import difflib
import io
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from hwgen_common.errors import HwgenError

MAX_TABLE_BYTES = 256 << 20
SEPARATORS = "\t;|,"
HEADER_SEARCH_LINES = 100
# A spreadsheet's error, such as #N/A or #REF!, is a missing value and not a comment.
COMMENT_PATTERN = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")

_MIN_SIMILARITY = 0.75
# "12.0" is how pandas writes an integer column with gaps. "1.000" may mean a thousand.
_INTEGER = re.compile(r"([+-]?[0-9]{1,18})(?:[.,]00?)?")
_SCIENTIFIC = re.compile(r"[+-]?[0-9](?:\.([0-9]{1,30}))?[eE]\+?0?([0-9])")
_NUMBERS = {
    decimal_mark: re.compile(
        rf"[+-]?(?:(?:[1-9][0-9]{{0,2}}(?:[{group_mark}' ’][0-9]{{3}})+|[0-9]+)"
        rf"(?:[{decimal_mark}][0-9]*)?|[{decimal_mark}][0-9]+)(?:[eE][+-]?[0-9]+)?"
    )
    for decimal_mark, group_mark in (".,", ",.")
}
_BOOLEANS = {"true": 1.0, "false": 0.0}


def read_csv_text(path: Path) -> io.StringIO:
    if not path.is_file():
        raise HwgenError(f"{path}: no such file")
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise HwgenError(f"{path} is above the limit of {MAX_TABLE_BYTES >> 20} MiB for a table")
    try:
        return io.StringIO(unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError as error:
        raise HwgenError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from error


def normalise_column_name(cell: str) -> str:
    """Lower case, with an underscore between words."""
    return "_".join(re.findall(r"[^\W_]+", cell.lower()))


def find_near_miss(expected_name: str, names: Iterable[str]) -> str | None:
    """The first of `names` that may be a misspelling, a compound or a prefix of `expected_name`."""
    for name in names:
        shorter, longer = sorted((name, expected_name), key=len)
        is_part = len(shorter) >= 3 and (
            longer.startswith(shorter) or longer.removesuffix("s").endswith(shorter)
        )
        similarity = difflib.SequenceMatcher(None, name[:64], expected_name).ratio()
        is_transposed = sorted(name) == sorted(expected_name)
        if is_part or shorter in longer.split("_") or is_transposed:
            return name
        if similarity >= _MIN_SIMILARITY:
            return name
    return None


def parse_integer(cell: str) -> int | None:
    """The integer that `cell` spells unambiguously, or None."""
    cell = cell.replace("−", "-")
    if match := _INTEGER.fullmatch(cell):
        return int(match[1])
    # NumPy writes every digit. A spreadsheet's 1.23E+05 may have lost some.
    match = _SCIENTIFIC.fullmatch(cell)
    is_exact = match and len(match[1] or "") >= int(match[2]) and float(cell).is_integer()
    return int(float(cell)) if is_exact else None


def parse_number(cell: str, decimal_mark: str) -> float | None:
    """The number that `cell` spells with `decimal_mark` and optional digit grouping, or None."""
    text = " ".join(cell.replace("−", "-").split())
    if not _NUMBERS[decimal_mark].fullmatch(text):
        return _BOOLEANS.get(text.lower())
    return float(re.sub(rf"[^0-9eE+\-{decimal_mark}]", "", text).replace(",", "."))


def is_number(cell: str) -> bool:
    return any(parse_number(cell, decimal_mark) is not None for decimal_mark in _NUMBERS)
