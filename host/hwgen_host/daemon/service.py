"""One device shared by many clients: queueing, batching, model swaps and health checks."""

import asyncio
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from typing import TypeVar

import numpy as np

from hwgen_common.errors import DeviceError, HwgenError
from hwgen_host import core_access
from hwgen_host.daemon import protocol, tensors
from hwgen_host.daemon.batching import DynamicBatcher
from hwgen_host.daemon.metrics import DaemonMetrics
from hwgen_host.daemon.protocol import InferenceRequest, InferenceResponse, RequestError
from hwgen_host.daemon.sequence_table import SequenceTable
from hwgen_host.daemon.settings import DaemonSettings
from hwgen_host.driver import DeviceProgram, Driver
from hwgen_host.pipeline import Encoder, Pipeline
from hwgen_host.sequence_state import check_streaming_cut

Result = TypeVar("Result")

MAX_SCORES = 1 << 23
# A request within both limits is parsed on the event loop, and batched with other clients'.
SMALL_REQUEST_BYTES = 1 << 16
SMALL_REQUEST_SCORES = 1 << 13
# One large request is decoded while another is on the device.
LARGE_REQUEST_SLOTS = 2
log = logging.getLogger(__name__)


class InferenceService:
    """`read_program` reads the served model's file again. Call the methods on one event loop."""

    def __init__(
        self, driver: Driver, settings: DaemonSettings, read_program: Callable[[], DeviceProgram]
    ) -> None:
        self.settings, self.metrics = settings, DaemonMetrics(driver)
        self._sequences = SequenceTable(driver, settings)
        self._is_streaming = driver.manifest.wire.sequence is not None
        self.extensions = ["binary_tensor_data"] + ["sequence"] * self._is_streaming
        if self._is_streaming:
            check_streaming_cut(settings.cut)
        self._driver, self._read_program = driver, read_program
        # The other two threads run the batches of small requests and the health checks.
        self._workers = ThreadPoolExecutor(LARGE_REQUEST_SLOTS + 2, "hwgen-request")
        self._batcher = DynamicBatcher(self._run_batch)
        self._large_slots = asyncio.Semaphore(LARGE_REQUEST_SLOTS)
        self._swap_lock = asyncio.Lock()
        self._class_count = driver.class_count
        self._queued_count = self._consecutive_failures = 0
        self.metrics.queued_requests.set_function(lambda: self._queued_count)
        self.metrics.ready.set_function(lambda: self.is_ready)
        self.metrics.open_sequences.set_function(lambda: len(self._sequences))
        _load_kernels(driver, settings.cut)

    @property
    def is_ready(self) -> bool:
        return self._driver.failure is None and not self._driver.needs_repair

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)

    def describe_model(self) -> dict[str, object]:
        driver, pipeline = self._driver, self._driver.pipeline
        input_datatype = "UINT8" if pipeline.takes_pixels else "FP32"
        input_shape = pipeline.sample_shape if self._is_streaming else pipeline.raw_shape
        outputs = _compute_outputs(pipeline, np.zeros((1, self._class_count), np.float32))
        return {
            "name": self.settings.name,
            "versions": ["1"],
            "platform": "hwgen",
            "inputs": [_describe_tensor(protocol.INPUT, input_datatype, input_shape)],
            "outputs": [
                _describe_tensor(name, tensors.get_datatype_name(values.dtype), values.shape[1:])
                for name, values in outputs.items()
            ],
            "parameters": {
                "structure_hash": driver.manifest.structure_hash,
                "contents_hash": driver.contents_hash,
            },
        }

    def check_queue(self) -> None:
        if self._queued_count >= self.settings.queue:
            raise RequestError(
                429, f"the queue is full ({self._queued_count} requests); retry later"
            )

    @contextmanager
    def occupy_queue(self) -> Iterator[None]:
        self.check_queue()
        self._queued_count += 1
        try:
            yield
        finally:
            self._queued_count -= 1

    async def infer(self, body: bytes, json_length: str | None, encoding: str) -> InferenceResponse:
        """Cancelling the calling task drops the work that has not reached the device."""
        self._check_available()
        with self.occupy_queue():
            request = None
            if encoding == "identity" and len(body) <= SMALL_REQUEST_BYTES:
                request = protocol.parse_request(body, json_length)
            if request and self._is_batchable(request):
                response = await self._batcher.submit(request)
            else:
                if request and self._is_streaming:
                    await self._sequences.wait_for_turn(request.parameters.sequence_id)
                cancellation = threading.Event()

                def process_request() -> InferenceResponse:
                    return self._process_large_request(
                        request or self._parse_large_request(body, json_length, encoding),
                        cancellation,
                    )

                async with self._large_slots:
                    response = await self._run_in_worker(process_request, cancellation.set)
        if self._driver.needs_repair:  # another batch detected an error in the meantime
            self._check_available()
        return response

    async def swap_model(self) -> None:
        """Load the current contents of the model file between two requests."""
        core_access.check_loadable(self._driver.manifest)
        async with self._swap_lock, AsyncExitStack() as slots:
            program = await asyncio.to_thread(self._read_program)
            for _ in range(LARGE_REQUEST_SLOTS):
                await slots.enter_async_context(self._large_slots)
            await slots.enter_async_context(self._batcher.lock)
            await self._run_in_worker(lambda: self._driver.load(program))
            self._class_count = self._driver.class_count
            self._sequences.clear()
        self.metrics.model_swaps.inc()
        log.info("serving the model %s", self._driver.contents_hash)

    async def monitor_device(self, on_ready: Callable[[], object]) -> DeviceError:
        """Run the start-up self-test and the health checks. Return once recovery has timed out."""
        await self._run_in_worker(self._driver.check_device)
        on_ready()
        last_success = time.monotonic()
        while True:
            await asyncio.sleep(self.settings.check_interval_seconds)
            try:
                await self._run_in_worker(self._driver.check_device)
                last_success = time.monotonic()
            except DeviceError as error:
                if time.monotonic() - last_success > self.settings.device_timeout_seconds:
                    return error

    def _check_available(self) -> None:
        # Without this, each queued request would wait for a timeout of its own.
        if (failure := self._driver.failure) and self._consecutive_failures > 1:
            raise DeviceError(str(failure))
        if self._driver.needs_repair:
            raise RequestError(503, "the device is being tested and repaired; retry later")

    def _is_batchable(self, request: InferenceRequest) -> bool:
        cut = request.parameters.cut or self.settings.cut
        if self._is_streaming or cut != "stored" or not request.samples.ndim:
            return False
        return len(request.samples) * self._class_count <= SMALL_REQUEST_SCORES

    async def _run_in_worker(
        self, function: Callable[[], Result], on_cancel: Callable[[], None] = lambda: None
    ) -> Result:
        """If cancelled, wait for `function`, so that the caller's slot is held while it runs."""
        future = asyncio.get_running_loop().run_in_executor(self._workers, function)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            on_cancel()
            await asyncio.gather(future, return_exceptions=True)
            raise

    async def _run_batch(
        self, requests: list[InferenceRequest]
    ) -> list[InferenceResponse | Exception]:
        self.metrics.batches.inc()
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._workers, self._process_batch, requests)

    def _process_batch(
        self, requests: list[InferenceRequest]
    ) -> list[InferenceResponse | Exception]:
        # The dtype sets the scale of a pixel, so only requests of one dtype may be concatenated.
        groups = defaultdict(list)
        for index, request in enumerate(requests):
            groups[request.samples.dtype, request.samples.shape[1:]].append(index)
        responses: dict[int, InferenceResponse | Exception] = {}
        for indices in groups.values():
            group = self._process_group([requests[index] for index in indices])
            responses.update(zip(indices, group, strict=True))
        return [responses[index] for index in range(len(requests))]

    def _process_group(
        self, requests: list[InferenceRequest]
    ) -> Sequence[InferenceResponse | Exception]:
        try:
            samples = np.concatenate([request.samples for request in requests])
            samples = self._driver.pipeline.prepare_samples(samples)
            return self._respond(requests, partial(self._driver.compute_scores, samples))
        except HwgenError as error:
            if len(requests) == 1 or isinstance(error, DeviceError):
                return [error] * len(requests)
        # The checks apply per sample, and precede the exchange. Find the invalid requests.
        return [self._process_group([request])[0] for request in requests]

    def _parse_large_request(
        self, body: bytes, json_length: str | None, encoding: str
    ) -> InferenceRequest:
        body = protocol.decompress_body(body, encoding, self.settings.max_request_bytes)
        return protocol.parse_request(body, json_length)

    def _process_large_request(
        self, request: InferenceRequest, cancellation: threading.Event
    ) -> InferenceResponse:
        pipeline, max_rows = self._driver.pipeline, max(1, MAX_SCORES // self._class_count)
        samples, parameters = request.samples, request.parameters
        cut = parameters.cut or self.settings.cut
        if self._is_streaming:
            check_streaming_cut(cut)
            recording = _to_recording(pipeline, samples)
            compute = partial(
                self._sequences.compute_scores, recording, parameters, max_rows, cancellation
            )
        else:
            if len(samples := pipeline.prepare_samples(samples)) > max_rows:
                raise RequestError(413, f"a request may have at most {max_rows:,} samples")
            compute = partial(self._driver.compute_scores, samples, cut, cancellation=cancellation)
        [response] = self._respond([request], compute)
        return response

    def _respond(
        self, requests: list[InferenceRequest], compute_scores: Callable[[], np.ndarray]
    ) -> list[InferenceResponse]:
        """`compute_scores` returns the rows of all `requests`, in order."""
        pipeline = self._driver.pipeline
        output_names = _compute_outputs(
            pipeline, np.zeros((0, self._class_count), np.float32)
        ).keys()
        for request in requests:
            protocol.check_outputs(request, output_names)
            if request.parameters.sequence_id and not self._is_streaming:
                raise HwgenError("this design keeps no state between requests; omit sequence_id")
        self._check_available()
        try:
            scores = compute_scores()
        except DeviceError:
            self._consecutive_failures += 1
            raise
        self._consecutive_failures = 0
        self.metrics.samples.inc(len(scores))
        outputs, responses, start = _compute_outputs(pipeline, scores), [], 0
        for request in requests:
            end = len(scores) if len(requests) == 1 else start + len(request.samples)
            own_outputs = {name: values[start:end] for name, values in outputs.items()}
            responses.append(protocol.encode_response(self.settings.name, request, own_outputs))
            start = end
        return responses


def _compute_outputs(pipeline: Pipeline, scores: np.ndarray) -> dict[str, np.ndarray]:
    """`class` is the stored label if that is an integer, and otherwise its index."""
    if pipeline.decoder.is_regression:
        return {"values": scores}
    predictions = pipeline.decoder.predict(scores)
    if predictions.dtype.kind == "U":
        return {"scores": scores, "class": scores.argmax(axis=1), "label": predictions}
    return {"scores": scores, "class": predictions}


def _to_recording(pipeline: Pipeline, values: np.ndarray) -> np.ndarray:
    """Triton's clients may put a batch axis of size 1 before the frames."""
    if values.ndim < 2:
        raise HwgenError(f"a recording is [frame, ...], not of shape {list(values.shape)}")
    has_batch_axis = values.ndim > 2 and len(values) == 1 and values.size != pipeline.frame_size
    return values[0] if has_batch_axis else values


def _describe_tensor(name: str, datatype: str, shape: tuple[int, ...]) -> dict[str, object]:
    return {"name": name, "datatype": datatype, "shape": [-1, *shape]}


def _load_kernels(driver: Driver, cut: str) -> None:
    """Load Numba's compiled functions, which would delay the first request, and check `cut`."""
    pipeline, wire = driver.pipeline, driver.manifest.wire
    if isinstance(pipeline.encoder, Encoder):
        image = np.zeros((1, *pipeline.raw_shape), np.uint8)
        pipeline.encode(image, "batch")
        if wire.on_chip:
            pipeline.encode_records(image, wire, cut)
    pipeline.decode_records(np.zeros((1, wire.result_bytes), np.uint8), wire)
