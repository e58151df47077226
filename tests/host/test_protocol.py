import gzip
import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hwgen_common.errors import HwgenError
from hwgen_host.daemon.protocol import decompress_body, parse_request
from hwgen_host.daemon.settings import DaemonSettings
from hwgen_host.pipeline import Decoder, Encoder, Pipeline
from support.clients import encode_request

PIPELINES = [
    Pipeline.for_images((2, 2), 2, flat=True, encoder=Encoder("poisson"), decoder=Decoder()),
    Pipeline.for_integer_frames((2,), 2, -3, 3),
]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=8,
)


def encode_json_request(**overrides):
    tensor = {"name": "input", "shape": [1, 4], "datatype": "UINT8", "data": [1, 2, 3, 4]}
    return json.dumps({"inputs": [tensor | overrides]}).encode()


def check_works_or_raises(body, json_length):
    for pipeline in PIPELINES:
        try:
            encoded = pipeline.encode(parse_request(body, json_length).samples)
        except HwgenError as error:
            assert 0 < len(str(error)) < 400
        else:
            assert encoded.shape[1:] == (2, *pipeline.input_shape)


def test_data_may_be_flat_or_nested():
    for data in ([1, 2, 3, 4], [[1, 2, 3, 4]]):
        samples = parse_request(encode_json_request(data=data), None).samples
        assert (samples.dtype, samples.tolist()) == (np.uint8, [[1, 2, 3, 4]])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (encode_json_request(data=[1, 2, 3, 256]), "uint8 cannot represent"),
        (encode_json_request(data=[1, 2, 3, 0.5]), "uint8 cannot represent"),
        (encode_json_request(data=[1, 2, 3]), "shape"),
        (encode_json_request(data=[[1, 2], [3, 4]]), "shape"),
        (encode_json_request(data=[[1, 2], [3]]), "equal length"),
        (encode_json_request(data=[[], [], [], []]), "shape"),
        (encode_json_request(data=[[1, 2, 3, []]]), "shape"),
        (encode_json_request(data=["1", 2, 3, 4]), "got `str`"),
        (encode_json_request(data=[None, 2, 3, 4]), "got `null`"),
        (encode_json_request(data=["1,2,3,4"]), "the input"),
        (encode_json_request(shape=[1] * 5000), "limit"),
        (encode_json_request(shape=[-1, 4]), "shape"),
        (encode_json_request(shape=[0, 2**70], data=[]), "the input"),
        (encode_json_request(datatype="BYTES"), "datatype"),
        (encode_json_request(name="x"), "named 'input'"),
        (encode_json_request(parameters={"binary_data_size": 4}), "either"),
        (encode_json_request(parameters={"shared_memory_region": "a"}), "shared memory"),
        (b'{"a":' + b"[" * 100_000, "recursion"),
        (b"", "the request"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_names_its_cause(body, cause):
    with pytest.raises(HwgenError, match=cause):
        parse_request(body, None)


@settings(max_examples=300)
@given(
    st.fixed_dictionaries(
        {},
        optional={
            "data": JSON | st.lists(st.integers(-1, 3) | st.floats(), min_size=4, max_size=4),
            "shape": JSON | st.lists(st.integers(0, 4), max_size=4),
            "datatype": st.sampled_from(["BOOL", "INT8", "UINT64", "FP16", "FP32", "FP64", ""]),
            "parameters": JSON,
        },
    )
)
def test_fuzzed_json(overrides):
    check_works_or_raises(encode_json_request(**overrides), None)


@settings(max_examples=300)
@given(st.integers(0, 170), st.integers(0, 3), st.binary(max_size=3), st.none() | st.text("-0159x"))
def test_fuzzed_binary(start, length, patch, json_length):
    body, headers = encode_request(np.ones((2, 4), np.uint8))
    [true_length] = headers.values()
    check_works_or_raises(body[:start] + patch + body[start + length :], json_length or true_length)


def test_a_long_json_tensor_is_decoded_in_little_memory():
    values = np.random.default_rng(0).integers(256, size=(2000, 2, 250))
    body = encode_json_request(shape=values.shape, data=values.tolist())
    tracemalloc.start()
    samples = parse_request(body, None).samples
    with pytest.raises(HwgenError, match="shape"):
        parse_request(body.replace(b"[[[", b"[[[" + b"[]," * 100_000, 1), None)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(samples, values)
    assert peak_bytes < 5 * len(body)


def test_compressed_bodies_respect_the_limit():
    compressed = gzip.compress(bytes(1 << 22))
    assert decompress_body(compressed, "gzip", 1 << 22) == bytes(1 << 22)
    for body, encoding, cause in [
        (compressed, "gzip", "over 1 MiB"),
        (compressed[:100], "gzip", "complete"),
        (b"plain", "deflate", "not deflate"),
        (compressed, "br", "gzip or deflate"),
    ]:
        with pytest.raises(HwgenError, match=cause):
            decompress_body(body, encoding, 1 << 20)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"host": "0.0.0.0"}, "set a token"),
        ({"host": ""}, "set a token"),
        ({"host": "::"}, "set a token"),
        ({"host": "localhost.example"}, "set a token"),
        ({"token": ""}, "at least 16"),
        ({"name": "a/b"}, "name="),
        ({"port": 70_000}, "port=70000"),
        ({"queue": 0}, "queue=0"),
    ],
)
def test_unsafe_settings_are_rejected(options, cause):
    with pytest.raises(HwgenError, match=cause):
        DaemonSettings(**options)
