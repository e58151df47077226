import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hwgen_common.formats.wire import Layout


@st.composite
def layouts(draw):
    channels = draw(st.integers(1, 9))
    pixels = draw(st.just(()) | st.tuples(st.integers(1, 3), st.integers(1, 3)))
    bits = draw(st.sampled_from([1, 2, 4, 8, 16, 32, 64]))
    signed = bits == 64 or (bits > 1 and draw(st.booleans()))
    return Layout((channels, *pixels), channels + draw(st.integers(0, 3)), bits, signed)


def pack_with_python_integers(layout, record, record_bytes):
    number, bit_offset = 0, 0
    for tensor in record:
        for pixel in tensor.reshape(len(tensor), -1).T.tolist():
            for value in pixel + [0] * (layout.slots - len(pixel)):
                number |= value % 2**layout.value_bits << bit_offset
                bit_offset += layout.value_bits
    return number.to_bytes(record_bytes, "little")


@settings(max_examples=300)
@given(layouts(), st.integers(0, 3), st.integers(1, 3), st.sampled_from([8, 64]), st.integers(0))
def test_records_are_their_values_from_the_low_bit_up(layout, records, steps, alignment, seed):
    low = -(2 ** (layout.value_bits - 1)) * layout.signed
    tensors = np.random.default_rng(seed).integers(
        low, low + 2**layout.value_bits - 1, (records, steps, *layout.shape), endpoint=True
    )
    record_bytes = math.ceil(steps * layout.values * layout.value_bits / 8 / alignment) * alignment
    packed = layout.pack(tensors, record_bytes)
    assert packed.shape == (records, record_bytes)
    assert packed.tobytes() == b"".join(
        pack_with_python_integers(layout, t, record_bytes) for t in tensors
    )
    np.testing.assert_array_equal(layout.unpack(packed, steps), tensors)
