"""Tensors as the Open Inference Protocol encodes them, in JSON and in binary."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np

DATATYPES = {
    "BOOL": np.dtype(bool),
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
}
_DATATYPE_NAMES = {dtype: name for name, dtype in DATATYPES.items()}

# A value takes over 30 bytes as a Python object, so JSON is converted in chunks.
_CHUNK_BYTES = 1 << 18
_CHUNK_VALUES = 1 << 16
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b"[],"))
_decode_numbers = msgspec.json.Decoder(list[float | bool]).decode


def get_datatype_name(dtype: np.dtype) -> str:
    return "BYTES" if dtype.kind == "U" else _DATATYPE_NAMES[dtype]


def decode_binary_tensor(data: memoryview, dtype: np.dtype, shape: Sequence[int]) -> np.ndarray:
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{len(data)} bytes are not {dtype} values of shape {list(shape)}")
    values = np.frombuffer(data, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(data, dtype)
    return values.reshape(shape)


def decode_json_tensor(text: bytes, dtype: np.dtype, shape: Sequence[int]) -> np.ndarray:
    """Decode the valid JSON `text`: one flat list, or lists nested as `shape` says."""
    value_count = math.prod(shape)
    shape_error = ValueError(
        f"data must hold the {value_count} numbers of shape {list(shape)}, in one list or in "
        "lists of equal length"
    )
    numbers = text.translate(None, b"[] \t\r\n")
    if not value_count and not numbers.strip(b","):
        return np.empty(shape, dtype)
    if numbers.count(b",") + 1 != value_count or not _has_shape(text, shape):
        raise shape_error
    values = np.empty(value_count, dtype)
    start = index = 0
    while start < len(numbers):
        end = numbers.find(b",", start + _CHUNK_BYTES)
        end = len(numbers) if end < 0 else end
        chunk = np.array(_decode_numbers(b"[%b]" % numbers[start:end]), np.float64)
        converted = values[index : index + len(chunk)]
        with np.errstate(all="ignore"):
            converted[:] = chunk
        if dtype.kind != "f" and (converted != chunk).any():
            value = chunk[converted != chunk][0]
            raise ValueError(f"data holds {value:g}, which {dtype} cannot represent")
        start, index = end + 1, index + len(chunk)
    if index != value_count:
        raise shape_error
    return values.reshape(shape)


def encode_binary_tensor(values: np.ndarray) -> bytes:
    if values.dtype.kind != "U":
        return values.tobytes()
    elements = map(str.encode, values.flat)
    return b"".join(len(element).to_bytes(4, "little") + element for element in elements)


def encode_json_tensor(values: np.ndarray) -> msgspec.Raw:
    flat = values.ravel()
    chunks = (
        msgspec.json.encode(flat[start : start + _CHUNK_VALUES].tolist())[1:-1]
        for start in range(0, len(flat), _CHUNK_VALUES)
    )
    return msgspec.Raw(b"[%b]" % b",".join(chunks))


def _has_shape(text: bytes, shape: Sequence[int]) -> bool:
    list_count = text.count(b"[")
    if list_count == 1:
        return text.startswith(b"[") and text.endswith(b"]")
    # Counting first keeps the expected structure no longer than `text`.
    if list_count != sum(math.prod(shape[:axis]) for axis in range(len(shape))):
        return False
    structure = b""
    for size in reversed(shape):
        structure = b"[%b%b]" % ((structure + b",") * (size - 1), structure)
    return text.translate(None, _NON_STRUCTURAL_BYTES) == structure
