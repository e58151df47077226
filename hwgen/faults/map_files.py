"""Measured fault maps, as CSV or .npz."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hwgen.data.csv_tables import CsvTable, read_table, write_table
from hwgen.errors import HwgenError
from hwgen.faults.maps import (
    WHOLE_WEIGHT,
    FaultMap,
    Layer,
    LayerFaults,
    ParameterFaults,
    ParameterSite,
    find_layer,
)
from hwgen.network.nodes import get_integer_range, sign_extend
from hwgen_common.files import (
    FileType,
    create_csv_file_type,
    create_npz_file_type,
    write_atomically,
)
from hwgen_host.inputs.arrays import list_array_names, read_arrays
from hwgen_host.inputs.csv_text import parse_integer

FORMAT_VERSION = 1

_REQUIRED = ("layer", "output", "input", "fault")
_OPTIONAL = ("bit", "weight_bits", "parameter")
_ALIASES = {"stuck": "fault", "stuck_at": "fault", "bit_index": "bit", "bit_position": "bit"}
_PARTS = ("stuck_mask", "stuck_value", "weight_bits")
_WEIGHTS = "weights"
# Unlike a bare number, none of these could mean both "stuck at 1" and "stuck at the code 1".
_FAULT = re.compile(r"(?:sa|stuckat)([01])|code=?([+-]?[0-9]{1,18})|([01])")
_RAIL, _CODE, _DIGIT = range(3)


class _StuckArray(NamedTuple):
    """The faults of a parameter, or of weights, whose `site` then has the field _WEIGHTS."""

    site: ParameterSite
    mask: np.ndarray
    value: np.ndarray


def read_fault_map(path: Path, layers: Sequence[Layer]) -> FaultMap:
    weights = {layer.name: LayerFaults.create_fault_free(layer) for layer in layers}
    parameters = {}
    read_file = _read_npz if path.suffix.lower() == ".npz" else _read_csv
    for site, mask, value in read_file(path, layers):
        if site.field == _WEIGHTS:
            layer = weights[site.node].layer
            weights[site.node] = LayerFaults(layer, mask.astype(np.int16), value.astype(np.int16))
        else:
            parameters[site.key] = ParameterFaults(site, mask, site.decode_bits(value))
    return FaultMap(weights, parameters=parameters)


def write_fault_map(path: str | Path, fault_map: FaultMap) -> None:
    """Write the stuck values and bits, as .npz or CSV according to the suffix of `path`."""
    path, layers, parameters = Path(path), fault_map.layers.values(), fault_map.parameters.values()
    if any(faults.noisy is not None or faults.flip_mask is not None for faults in layers):
        raise HwgenError("a map file holds stuck bits; apply rwf or ber faults to a network first")
    arrays = [_StuckArray(_get_weight_site(f.layer), f.stuck_mask, f.stuck_value) for f in layers]
    arrays += [_StuckArray(f.site, f.stuck_mask, f.stuck_value) for f in parameters]
    if path.suffix.lower() == ".csv":
        header = _REQUIRED + _OPTIONAL[: 3 if parameters else 2]
        rows = (row[: len(header)] for array in arrays for row in _format_rows(array))
        write_table(path, header, rows)
    elif path.suffix.lower() == ".npz":
        entries: dict[str, Any] = {"format_version": FORMAT_VERSION}
        for site, mask, value in arrays:
            keys = (_get_npz_prefix(site) + part for part in _PARTS)
            entries.update(zip(keys, (mask, value, site.bits), strict=True))
        with write_atomically(path) as temporary, temporary.open("wb") as file:
            np.savez_compressed(file, **entries)
    else:
        raise HwgenError(f"{path}: the name of a fault map must end in .csv or .npz")


def get_map_file_type(path: Path) -> FileType:
    """The files that `write_fault_map` writes. A table with a column of the user's is not one."""
    if path.suffix.lower() == ".npz":
        return create_npz_file_type("a fault map", rf"format_version|.+/({'|'.join(_PARTS)})")
    types = [create_csv_file_type("", _REQUIRED + _OPTIONAL[:count]) for count in (2, 3)]
    return FileType("a fault map as hwgen writes it", lambda p: any(t.matches(p) for t in types))


def _get_weight_site(layer: Layer) -> ParameterSite:
    return ParameterSite(layer.name, _WEIGHTS, layer.shape, layer.weight_bits, signed=True)


def _get_matrix_shape(site: ParameterSite) -> tuple[int, int]:
    return site.shape[0], math.prod(site.shape[1:])


def _get_rails(site: ParameterSite) -> tuple[int, int]:
    """The values of SA0 and of SA1."""
    high = site.value_range[1]
    return -high * site.signed, high


def _get_npz_prefix(site: ParameterSite) -> str:
    return f"{site.node}/" if site.field == _WEIGHTS else f"{site.node}/{site.field}/"


def _format_rows(array: _StuckArray) -> Iterator[tuple]:
    site = array.site
    masks = sign_extend(array.mask.astype(np.int64), site.bits).reshape(_get_matrix_shape(site))
    indices = np.nonzero(masks)
    values = site.decode_bits(array.value.reshape(masks.shape)[indices].astype(np.int64))
    rails = dict(zip(_get_rails(site), ("SA0", "SA1"), strict=True))
    columns = (column.tolist() for column in (*indices, masks[indices], values))
    for output, source, mask, value in zip(*columns, strict=True):
        address = (site.node, output, source)
        if mask != WHOLE_WEIGHT:
            for bit in range(site.bits):
                if mask >> bit & 1:
                    yield *address, f"SA{value >> bit & 1}", bit, site.bits, site.field
        elif value in rails:
            yield *address, rails[value], None, None, site.field
        else:
            yield *address, f"code={value}", None, site.bits, site.field


def _find_site(layers: Sequence[Layer], name: str, field: str) -> ParameterSite:
    """`name` is a node's, or that of a layer in which one node has `field`."""
    field = re.sub(r"[\s-]", "_", field.lower())
    if field in ("", "weight", _WEIGHTS):
        return _get_weight_site(find_layer(layers, name))
    by_key = {site.key: site for layer in layers for site in layer.parameters}
    if (name, field) in by_key:
        return by_key[name, field]
    sites = find_layer(layers, name).parameters
    if len(matches := [site for site in sites if site.field == field]) != 1:
        choices = ", ".join(f"{site.field} of {site.node}" for site in sites)
        raise HwgenError(f"parameter={field!r} must name exactly one of: {choices}")
    return matches[0]


def _read_csv(path: Path, layers: Sequence[Layer]) -> Iterator[_StuckArray]:
    table = read_table(path, _REQUIRED, _OPTIONAL, _ALIASES)
    sites = [site for layer in layers for site in (_get_weight_site(layer), *layer.parameters)]
    site_indices = _decode_rows(
        table, ("layer", "parameter"), lambda *cells: sites.index(_find_site(layers, *cells))
    )
    forms, numbers = _decode_rows(table, ("fault",), _parse_fault).reshape(-1, 2).T
    outputs, inputs = table.parse_integers("output"), table.parse_integers("input")
    bits, has_bit = table.parse_integers("bit", empty=0), table.find_filled_cells("bit")
    widths = table.parse_integers("weight_bits", empty=0)
    table.check_rows(has_bit & (forms == _CODE), "a bit is stuck at SA0 or SA1, not at a code")
    table.check_rows(
        ~has_bit & (forms == _DIGIT),
        "a bare 0 or 1 needs a bit; a whole weight is SA0 (-1), SA1 (+1) or code=N",
    )
    for site_index in np.unique(site_indices):
        site, selected = sites[site_index], site_indices == site_index
        output_count, input_count = _get_matrix_shape(site)
        for label, values, first, last in (
            ("outputs", outputs, 0, output_count - 1),
            ("inputs", inputs, 0, input_count - 1),
            ("bits", bits, 0, site.bits - 1),
            ("codes", numbers, *site.value_range),
        ):
            outside = selected & ((values < first) | (values > last))
            table.check_rows(outside, f"{site.node} has {label} {first} to {last}")
        other_width = selected & (widths != 0) & (widths != site.bits)
        cause = f"weight_bits must be {site.bits}, the width of the {site.field} of {site.node}"
        table.check_rows(other_width, cause)
        rows = np.flatnonzero(selected)
        number, bit = numbers[rows], bits[rows]
        whole = np.where(forms[rows] == _CODE, number, np.take(_get_rails(site), number & 1))
        masks = sign_extend(np.where(has_bit[rows], 1 << bit, WHOLE_WEIGHT), site.bits)
        values = sign_extend(np.where(has_bit[rows], number << bit, whole), site.bits)
        mask, value = np.zeros((2, output_count * input_count), np.int64)
        index = outputs[rows] * input_count + inputs[rows]
        np.bitwise_or.at(mask, index, masks)
        np.bitwise_or.at(value, index, values)
        if (conflicts := rows[value[index] & masks != values]).size:
            table.raise_row_error(conflicts[0], "another line has this cell stuck at another value")
        yield _StuckArray(site, mask.reshape(site.shape), value.reshape(site.shape))


def _parse_fault(cell: str) -> tuple[int, int]:
    # A hyphen before a code's digits is its sign.
    plain = re.sub(r"[\s_]|(?<=[akt])-", "", cell.lower().replace("−", "-"))
    if not (match := _FAULT.fullmatch(plain)) or not match.lastindex:
        raise HwgenError(f"fault must be SA0, SA1 or code=N, not {cell!r}")
    return match.lastindex - 1, int(match[match.lastindex])


def _decode_rows(
    table: CsvTable, columns: Iterable[str], parse: Callable[..., object]
) -> np.ndarray:
    """`parse` of each row's cells in `columns`, called once for each distinct row."""
    rows = list(zip(*(table.columns[column] for column in columns), strict=True))
    order = {cells: index for index, cells in enumerate(dict.fromkeys(rows))}
    parsed = []
    for cells in order:
        try:
            parsed.append(parse(*map(_normalize_integer, cells)))
        except HwgenError as error:
            table.raise_row_error(rows.index(cells), str(error))
    return np.array(parsed, np.int64)[np.fromiter(map(order.__getitem__, rows), int, len(rows))]


def _normalize_integer(cell: str) -> str:
    number = parse_integer(cell)
    return cell if number is None else str(number)


def _read_npz(path: Path, layers: Sequence[Layer]) -> Iterator[_StuckArray]:
    names = list_array_names(path)
    if "format_version" in names:
        names.remove("format_version")
        if (version := read_arrays(path, ["format_version"])[0].tolist()) != FORMAT_VERSION:
            raise HwgenError(f"{path} has format version {version}; upgrade hwgen")
    parameters = {_get_npz_prefix(site): site for layer in layers for site in layer.parameters}
    keys: dict[ParameterSite, str] = {}
    for name in names:
        stem, _, part = name.rpartition("/")
        key = f"{stem}/" if part in _PARTS else name
        try:
            site = parameters.get(key) or _find_site(layers, key.removesuffix("/"), _WEIGHTS)
        except HwgenError as error:
            raise HwgenError(f"{path}: {error}") from None
        if keys.setdefault(site, key) != key:
            raise HwgenError(f"{path} gives the faults of {site.node} twice")
    for site, key in keys.items():
        if not key.endswith("/"):
            signs = _read_site_array(path, key, site, -1, 1)
            yield _StuckArray(site, (signs != 0) * WHOLE_WEIGHT, signs * site.value_range[1])
            continue
        width_key = f"{key}weight_bits"
        if width_key in names and (bits := read_arrays(path, [width_key])[0].tolist()) != site.bits:
            raise HwgenError(
                f"{path} has weight_bits={bits}, and the {site.field} of {site.node} have "
                f"{site.bits} bits"
            )
        # A bit pattern may be written signed or unsigned.
        bounds = get_integer_range(site.bits)[0], get_integer_range(site.bits, signed=False)[1]
        mask, value = (_read_site_array(path, key + part, site, *bounds) for part in _PARTS[:2])
        yield _StuckArray(site, mask, value & mask)


def _read_site_array(path: Path, name: str, site: ParameterSite, low: int, high: int) -> np.ndarray:
    (values,) = read_arrays(path, [name])
    if values.shape not in (site.shape, _get_matrix_shape(site)):
        raise HwgenError(f"{path}: {name} has shape {values.shape}, and the layer {site.shape}")
    if values.dtype.kind == "b":
        raise HwgenError(f"{path}: {name} is Boolean, which does not say stuck at what value")
    if values.min() < low or values.max() > high or (values % 1).any():
        raise HwgenError(f"{path}: {name} must hold integers from {low} to {high}")
    return sign_extend(values.astype(np.int64), site.bits).reshape(site.shape)
