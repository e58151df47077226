"""Row encodings, and their repair around stuck cells."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hwgen_common.formats.row_encoding import RowEncoding, count_check_bits, list_syndromes


@pytest.mark.parametrize(("data_bits", "check_bits"), [(1, 3), (4, 4), (32, 7), (64, 8), (207, 9)])
def test_secded_has_the_textbook_size_and_distance(data_bits, check_bits):
    assert count_check_bits(data_bits) == check_bits
    columns = list_syndromes(check_bits)[: data_bits + check_bits]
    double_errors = {a ^ b for a in columns for b in columns if a != b}
    assert len(set(columns)) == len(columns)
    assert not double_errors & {0, *columns}


@given(st.integers(1, 500), st.sampled_from(["parity", "secded"]), st.integers(1, 3), st.booleans())
def test_an_encoded_row_decodes_and_passes_its_check(data_bits, code, copies, repairable):
    encoding = RowEncoding(data_bits, code, copies, repairable, parity_bits=1 + data_bits % 8)
    data = np.random.default_rng(data_bits).integers(2, size=(3, data_bits), dtype=np.uint8)
    cells = encoding.encode(data)
    assert cells.shape == (3, encoding.width)
    assert np.array_equal(encoding.decode(cells), data)
    for row in cells.tolist():
        if code == "parity":
            groups = encoding.parity_bits
            assert not any(sum(row[first::groups]) % 2 for first in range(groups))
            continue
        columns = list_syndromes(count_check_bits(encoding.codeword_data_bits))
        for start in range(0, len(row), 216):
            syndrome = 0
            for cell, column in zip(row[start : start + 216], columns, strict=False):
                syndrome ^= cell * column
            assert syndrome == 0
