"""Parity and SECDED logic for the codes of `hwgen_common.formats.row_encoding`.

The expressions use whole-word operations, which simulate far faster than one per bit.
"""

import functools
import operator
from collections.abc import Sequence

from amaranth import Cat, Const, Mux, Value

from hwgen_common.formats.row_encoding import RowEncoding, count_check_bits, list_syndromes


def split_bits(word: Value, width: int) -> list[Value]:
    """`word` in parts of `width` bits; the last may be narrower."""
    return [word[start : start + width] for start in range(0, len(word), width)]


def reduce_xor(words: Sequence[Value]) -> Value:
    if len(Cat(words)) == len(words) > 2:
        return Cat(words).xor()
    half = len(words) // 2
    return reduce_xor(words[:half]) ^ reduce_xor(words[half:]) if half else words[0]


def encode_row(encoding: RowEncoding, data: Value) -> Value:
    """The cells for `data`, in an encoding that has one copy and no bypass flag."""
    if encoding.is_secded:
        check_bits = count_check_bits(encoding.codeword_data_bits)
        parts = split_bits(data, encoding.codeword_data_bits)
        return Cat(encode_codeword(part, check_bits) for part in parts)
    if encoding.code == "parity":
        parity = reduce_xor(split_bits(data, encoding.parity_bits))
        return Cat(data, parity.rotate_right(len(data) % encoding.parity_bits))
    return data


def extract_payload(encoding: RowEncoding, columns: Sequence[Value]) -> Value:
    if encoding.is_secded:
        return Cat(column[count_check_bits(encoding.codeword_data_bits) :] for column in columns)
    return Cat(columns)[: encoding.payload_bits]


def encode_codeword(data: Value, check_bits: int) -> Value:
    return Cat(compute_syndrome(Cat(Const(0, check_bits), data), check_bits), data)


def compute_syndrome(codeword: Value, check_bits: int) -> Value:
    return Cat((codeword & row).xor() for row in _list_matrix_rows(len(codeword), check_bits))


def correct_codeword(codeword: Value, syndrome: Value) -> Value:
    """`codeword` with the cell inverted whose error has `syndrome`, if there is one."""
    rows = _list_matrix_rows(len(codeword), len(syndrome))
    ones = (1 << len(codeword)) - 1
    matches = [
        Mux(bit, row, Const(row.value ^ ones, len(row)))
        for bit, row in zip(syndrome, rows, strict=True)
    ]
    # Synthesis shares the decoded groups of three, which leaves one LUT per cell.
    groups = [functools.reduce(operator.and_, matches[n : n + 3]) for n in range(0, len(rows), 3)]
    return codeword ^ functools.reduce(operator.and_, groups)


def classify_syndrome(syndrome: Value) -> tuple[Value, Value]:
    """Whether it shows one error, and whether it shows two. Every column has an odd weight."""
    is_odd = syndrome.xor()
    return is_odd, syndrome.any() & ~is_odd


@functools.cache
def _list_matrix_rows(width: int, check_bits: int) -> list[Const]:
    """The rows of the parity-check matrix, as masks over a codeword of `width` cells."""
    syndromes = list_syndromes(check_bits)[:width]
    return [
        Const(sum((syndrome >> row & 1) << cell for cell, syndrome in enumerate(syndromes)), width)
        for row in range(check_bits)
    ]
