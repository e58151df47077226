"""The Open Inference Protocol's messages, with Triton's binary tensor and sequence extensions."""

import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import numpy as np

from hwgen_common.errors import HwgenError
from hwgen_host.daemon import tensors

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
INPUT = "input"
MAX_RANK = 8
MAX_ID_LENGTH = 4096
# Lists other than `data` become Python objects, so their text is limited before it is decoded.
_MAX_LIST_BYTES = 4096

_Size = Annotated[int, msgspec.Meta(ge=0)]
_Identifier = Annotated[str, msgspec.Meta(max_length=MAX_ID_LENGTH)]
_NULL = msgspec.Raw(b"null")


class RequestError(HwgenError):
    """An error with its own HTTP status. Any other `HwgenError` gives status 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class _TensorParameters(msgspec.Struct, frozen=True):
    binary_data_size: _Size | None = None
    binary_data: bool | None = None
    # Extensions of Triton that would change the response if they were ignored.
    classification: int = 0
    shared_memory_region: str | None = None


class _InputMessage(msgspec.Struct):
    name: _Identifier
    shape: msgspec.Raw
    datatype: _Identifier
    parameters: _TensorParameters = _TensorParameters()
    data: msgspec.Raw = _NULL


class _OutputMessage(msgspec.Struct):
    name: str
    parameters: _TensorParameters = _TensorParameters()


class RequestParameters(msgspec.Struct, frozen=True):
    binary_data_output: bool = False
    cut: Literal["stored", "batch"] | None = None
    sequence_id: _Size | _Identifier = 0  # as in Triton, 0 and "" mean no sequence
    sequence_start: bool = False
    sequence_end: bool = False


class _InferenceMessage(msgspec.Struct):
    inputs: tuple[_InputMessage]
    id: _Identifier | None = None
    parameters: RequestParameters = RequestParameters()
    outputs: msgspec.Raw = _NULL


class _LoadMessage(msgspec.Struct):
    parameters: dict[str, msgspec.Raw] = {}


_decode_inference = msgspec.json.Decoder(_InferenceMessage).decode
_decode_shape = msgspec.json.Decoder(
    Annotated[list[_Size], msgspec.Meta(max_length=MAX_RANK)]
).decode
_decode_outputs = msgspec.json.Decoder(list[_OutputMessage] | None).decode


@dataclass(slots=True)
class InferenceRequest:
    id: str | None
    samples: np.ndarray
    parameters: RequestParameters
    outputs: dict[str, bool]  # whether each requested output is binary; empty requests them all


@dataclass(slots=True)
class InferenceResponse:
    body: bytes
    json_length: int | None  # None if no binary data follows the JSON


def decompress_body(body: bytes, encoding: str, max_bytes: int) -> bytes:
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "deflate"):
        raise RequestError(415, f"Content-Encoding must be gzip or deflate, not {encoding!r}")
    stream = zlib.decompressobj(32 + zlib.MAX_WBITS)  # accepts either header
    try:
        decompressed = stream.decompress(body, max_bytes + 1)
    except zlib.error as error:
        raise HwgenError(f"the body is not {encoding} data: {error}") from error
    check_body_length(len(decompressed), max_bytes)
    if not stream.eof or stream.unused_data:
        raise HwgenError(f"the body is not one complete {encoding} stream")
    return decompressed


def check_body_length(length: int, max_bytes: int) -> None:
    if length > max_bytes:
        raise RequestError(
            413, f"the request is over {max_bytes >> 20} MiB; send fewer samples per request"
        )


def parse_request(body: bytes, json_length: str | None) -> InferenceRequest:
    """`json_length` is the value of JSON_LENGTH_HEADER, which a body with binary data has."""
    field = JSON_LENGTH_HEADER
    try:
        json_end = len(body) if json_length is None else int(json_length)
        if not 0 <= json_end <= len(body):
            raise ValueError(f"it is {json_end}, but the body has {len(body)} bytes")
        field, view = "the request", memoryview(body)
        message = _decode_inference(view[:json_end])
        field = "outputs"
        outputs = _decode_outputs(_check_list_length(message.outputs)) or []
        [tensor] = message.inputs
        for parameters in (tensor.parameters, *(output.parameters for output in outputs)):
            if parameters.classification or parameters.shared_memory_region:
                raise HwgenError(
                    "shared memory and class_count are not supported; request the output 'class'"
                )
        field = "the input's shape"
        shape = _decode_shape(_check_list_length(tensor.shape))
        field = "the input"
        samples = _decode_tensor(tensor, shape, view[json_end:])
    except (ValueError, RecursionError) as error:
        raise HwgenError(f"{field}: {error!s:.300}") from error
    is_binary = {
        output.name: message.parameters.binary_data_output
        if output.parameters.binary_data is None
        else output.parameters.binary_data
        for output in outputs
    }
    return InferenceRequest(message.id, samples, message.parameters, is_binary)


def check_load_request(body: bytes) -> None:
    """Triton's `load` can upload a model. Here only a writer of the model file can change it."""
    try:
        is_upload = len(body) > _MAX_LIST_BYTES or bool(
            msgspec.json.decode(body or b"{}", type=_LoadMessage).parameters
        )
    except (ValueError, RecursionError) as error:
        raise HwgenError(f"the request: {error}") from error
    if is_upload:
        raise HwgenError("models cannot be uploaded; replace the daemon's model file, then load")


def check_outputs(request: InferenceRequest, output_names: Collection[str]) -> None:
    for name in request.outputs:
        if name not in output_names:
            raise HwgenError(
                f"the model has no output {name!r:.80}, only {', '.join(output_names)}"
            )


def encode_response(
    model_name: str, request: InferenceRequest, outputs: Mapping[str, np.ndarray]
) -> InferenceResponse:
    messages, blobs = [], []
    requested = request.outputs or dict.fromkeys(outputs, request.parameters.binary_data_output)
    for name, is_binary in requested.items():
        values = outputs[name]
        datatype = tensors.get_datatype_name(values.dtype)
        message: dict[str, object] = {"name": name, "datatype": datatype, "shape": values.shape}
        if is_binary:
            blobs.append(tensors.encode_binary_tensor(values))
            message["parameters"] = {"binary_data_size": len(blobs[-1])}
        else:
            message["data"] = tensors.encode_json_tensor(values)
        messages.append(message)
    identity = {} if request.id is None else {"id": request.id}
    header = msgspec.json.encode(
        {"model_name": model_name, "model_version": "1", **identity, "outputs": messages}
    )
    return InferenceResponse(b"".join([header, *blobs]), len(header) if blobs else None)


def _check_list_length(text: msgspec.Raw) -> msgspec.Raw:
    if len(text) > _MAX_LIST_BYTES:
        raise ValueError(f"the list has {len(text)} bytes, and the limit is {_MAX_LIST_BYTES}")
    return text


def _decode_tensor(tensor: _InputMessage, shape: list[int], binary: memoryview) -> np.ndarray:
    if tensor.name != INPUT:
        raise ValueError(f"the model takes one input, named {INPUT!r}, not {tensor.name!r}")
    if (dtype := tensors.DATATYPES.get(tensor.datatype)) is None:
        raise ValueError(
            f"datatype must be one of {', '.join(tensors.DATATYPES)}, not {tensor.datatype!r}"
        )
    size = tensor.parameters.binary_data_size
    if (size is None) == (tensor.data == _NULL):
        raise ValueError("set either data or the parameter binary_data_size")
    if (size or 0) != len(binary):
        raise ValueError(f"binary_data_size is {size}, but {len(binary)} bytes follow the JSON")
    if size is None:
        return tensors.decode_json_tensor(bytes(tensor.data), dtype, shape)
    return tensors.decode_binary_tensor(binary, dtype, shape)
