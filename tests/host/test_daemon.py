import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from http.client import HTTPConnection

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from hwgen_common.errors import DeviceError
from hwgen_host.daemon.server import Daemon, open_listener
from hwgen_host.daemon.service import InferenceService
from hwgen_host.daemon.settings import DaemonSettings
from hwgen_host.driver import Driver
from hwgen_host.pipeline import Pipeline
from support.clients import (
    INFER_PATH,
    draw_device_events,
    encode_request,
    get_metric,
    get_route,
    post_request,
    read_response,
    run_clients,
    wait_until,
)
from support.host import ReferenceDevice, run_daemon

TOKEN = "a-token-for-this-test"


@pytest.fixture(scope="module")
def address(rom_build):
    with run_daemon(rom_build, ReferenceDevice(rom_build), max_request_mb=2) as address:
        yield address


def call_infer(client, samples, datatype="UINT8", binary=True, name="hwgen", **options):
    tensor = triton.InferInput("input", list(samples.shape), datatype)
    return client.infer(name, [tensor.set_data_from_numpy(samples, binary)], **options)


def test_tritonclient_works_unchanged(address, model, images):
    images = images[:20]
    expected = model.scores(images)
    with triton.InferenceServerClient(address) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("hwgen") and not client.is_model_ready("other")
        assert json.loads(get_route(address, "/v2/models/hwgen/ready")[1]) == {
            "name": "hwgen",
            "ready": True,
        }
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        assert client.get_model_repository_index()[0]["state"] == "READY"
        metadata = client.get_model_metadata("hwgen", "1")
        assert [tensor["shape"] for tensor in metadata["inputs"] + metadata["outputs"]] == [
            [-1, 1, 28, 28],
            [-1, 10],
            [-1],
        ]
        mixed = [triton.InferRequestedOutput("class"), triton.InferRequestedOutput("scores", False)]
        results = [
            call_infer(client, images, request_id="first"),
            call_infer(client, images, binary=False, outputs=mixed, model_version="1"),
            call_infer(client, images[:, 0] / np.float32(255), "FP32"),
            call_infer(client, images.reshape(20, -1) / 255, "FP64", binary=False),
            call_infer(client, np.moveaxis(images, 1, 3).astype(np.int64), "INT64"),
            call_infer(client, images, request_compression_algorithm="gzip"),
            call_infer(client, images, request_compression_algorithm="deflate"),
        ]
        assert results[0].get_response()["id"] == "first"
        for result in results:
            np.testing.assert_array_equal(result.as_numpy("scores"), expected)
            np.testing.assert_array_equal(result.as_numpy("class"), expected.argmax(axis=1))
        assert call_infer(client, images[:0]).as_numpy("scores").size == 0


def test_a_request_may_select_the_batch_cut(address, model, images):
    transposed = np.ascontiguousarray(images.swapaxes(2, 3))
    expected = type(model)(model.network, model.pipeline.with_cut(transposed)).scores(transposed)
    _, _, scores = post_request(address, *encode_request(transposed, parameters={"cut": "batch"}))
    np.testing.assert_array_equal(scores, expected)


def test_tritonclient_gets_clear_errors(address, images):
    with triton.InferenceServerClient(address) as client:
        top_three = [triton.InferRequestedOutput("scores", class_count=3)]
        for call, cause in [
            (lambda: call_infer(client, images, name="other"), "serves 'hwgen'"),
            (lambda: call_infer(client, images[..., 1:]), r"\[N, 1, 28, 28\]"),
            (lambda: call_infer(client, np.float32(images), "FP32"), r"lie in \[0, 1\]"),
            (lambda: call_infer(client, np.tile(images, (20, 1, 1, 1))), "over 2 MiB"),
            (lambda: call_infer(client, images, outputs=top_three), "class_count"),
            (lambda: client.load_model("hwgen"), "fault_masks='ram'"),
            (lambda: client.load_model("hwgen", files={"file:1/a": b"a"}), "cannot be uploaded"),
            (
                lambda: call_infer(client, images, outputs=[triton.InferRequestedOutput("x")]),
                "no output",
            ),
            (lambda: call_infer(client, images, sequence_id=3), "keeps no state"),
            (lambda: client.get_inference_statistics(), "no such model"),
        ]:
            with pytest.raises(InferenceServerException, match=cause):
                call()
        assert call_infer(client, images[:1]).as_numpy("class").shape == (1,)


def test_a_body_without_content_length_respects_the_limit(address):
    assert post_request(address, (bytes(1 << 20) for _ in range(3)))[0] == 413


def test_web_pages_cannot_use_a_daemon_with_no_token(address):
    assert get_route(address, "/v2")[0] == 200
    assert get_route(address, "/v2", Origin="http://page.example")[0] == 403
    assert get_route(address, "/v2", Host="rebound.example")[0] == 403


def test_a_token_guards_all_but_health(rom_build, images):
    body, headers = encode_request(images[:1])
    with run_daemon(rom_build, ReferenceDevice(rom_build), token=TOKEN) as address:
        for path in ("/v2", "/metrics", "/v2/models/hwgen", "/v2/models/hwgen/ready"):
            assert get_route(address, path)[0] == 401
        for path in ("/v2/repository/index", "/v2/repository/models/hwgen/load"):
            assert post_request(address, b"", path=path)[0] == 401
        assert get_route(address, "/v2/health/ready")[0] == 200
        for credentials, status in [("", 401), ("é", 401), (TOKEN[:-1], 401), (TOKEN, 200)]:
            assert (
                post_request(address, body, headers | {"Authorization": f"Bearer {credentials}"})[0]
                == status
            )


def test_a_full_queue_rejects_and_a_stop_drains_it(rom_build, model, images):
    device, release = ReferenceDevice(rom_build), threading.Event()
    device.events.append(lambda: release.wait(60))
    with ThreadPoolExecutor(3) as pool:
        with run_daemon(rom_build, device, queue=3) as address:
            futures = [
                pool.submit(post_request, address, *encode_request(images[[n]])) for n in range(3)
            ]
            wait_until(lambda: get_metric(address, "hwgen_queued_requests") == 3)
            status, fields, _ = post_request(address, *encode_request(images))
            assert (status, "queue is full" in fields["error"]) == (429, True)
            threading.Timer(0.5, release.set).start()
        scores = np.concatenate([request.result()[2] for request in futures])
    np.testing.assert_array_equal(scores, model.scores(images[:3]))


def start_upload(address, body, headers, sent_bytes):
    connection = HTTPConnection(address, timeout=60)
    headers = headers | {"Content-Length": str(len(body))}
    connection.request("POST", INFER_PATH, body[:sent_bytes], headers)
    return connection


def test_a_stalled_upload_times_out(rom_build, images):
    with run_daemon(rom_build, ReferenceDevice(rom_build), transfer_timeout_seconds=0.2) as address:
        with closing(start_upload(address, *encode_request(images[:1]), -1)) as connection:
            assert read_response(connection.getresponse())[0] == 408
        assert get_metric(address, "hwgen_buffered_bytes") == 0


def test_stalled_uploads_and_idle_connections_do_not_lock_others_out(rom_build, model, images):
    body, headers = encode_request(np.resize(images, (1300, 1, 28, 28)))
    limits = {"queue": 2, "max_request_mb": 1, "max_idle_connections": 20}
    with (
        run_daemon(
            rom_build, ReferenceDevice(rom_build), eviction_delay_seconds=0, **limits
        ) as address,
        ExitStack() as stack,
    ):
        for sent_bytes in [10] * 30 + [-1] * 2:
            stack.enter_context(closing(start_upload(address, body, headers, sent_bytes)))
        wait_until(lambda: get_metric(address, "hwgen_buffered_bytes") > 2 * len(body) - 10)
        scores = post_request(address, *encode_request(images))[2]
        np.testing.assert_array_equal(scores, model.scores(images))
        assert len(body) - 1 <= get_metric(address, "hwgen_buffered_bytes") < 2 * len(body) - 10
        assert get_metric(address, "hwgen_requests_total", status="499") > 10


@pytest.mark.parametrize("headers", [{"A": "a" * 400_000}, {f"A{n}": "" for n in range(200)}])
def test_oversized_headers_are_rejected(address, headers):
    with suppress(ConnectionError):
        assert get_route(address, "/v2", **headers)[0] == 400
    assert get_route(address, "/v2")[0] == 200


@pytest.mark.parametrize("sample_count", [1, 200])
def test_the_work_of_a_disconnected_client_is_dropped(rom_build, images, sample_count, monkeypatch):
    monkeypatch.setattr(Pipeline, "batch_size", 16)
    device, release = ReferenceDevice(rom_build), threading.Event()
    device.events.append(lambda: release.wait(60))
    request = encode_request(images[:sample_count])
    with run_daemon(rom_build, device) as address:
        with ExitStack() as stack:
            stack.enter_context(closing(start_upload(address, *request, None)))
            wait_until(lambda: device.batch_sizes)
            for _ in range(7):
                stack.enter_context(closing(start_upload(address, *request, None)))
            wait_until(lambda: get_metric(address, "hwgen_queued_requests") == 8)
        wait_until(lambda: get_metric(address, "hwgen_queued_requests") <= 2)
        release.set()
        wait_until(lambda: get_metric(address, "hwgen_requests_total", status="499") == 8)
        assert post_request(address, *encode_request(images[:2]))[0] == 200
    assert device.batch_sizes == [min(sample_count, 16), 2]


def test_small_requests_share_a_batch_and_fail_alone(rom_build, model, images):
    device, release = ReferenceDevice(rom_build), threading.Event()
    device.events.append(lambda: release.wait(60))
    requests = [encode_request(images[n : 2 * n + 1]) for n in range(5)]
    requests += [
        encode_request(images[[n]] / np.float32(scale), "FP32") for n, scale in enumerate((255, 1))
    ]
    with run_daemon(rom_build, device) as address, ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(post_request, address, *requests[0])]
        wait_until(lambda: device.batch_sizes)
        futures += [pool.submit(post_request, address, *request) for request in requests[1:]]
        wait_until(lambda: get_metric(address, "hwgen_queued_requests") == 7)
        release.set()
        statuses, _, scores = zip(*(future.result() for future in futures), strict=True)
    assert (statuses, sorted(device.batch_sizes)) == ((200,) * 6 + (400,), [1, 1, 14])
    for n in range(5):
        np.testing.assert_array_equal(scores[n], model.scores(images[n : 2 * n + 1]))
    np.testing.assert_array_equal(scores[5], scores[0])


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize(
    ("fields", "output"),
    [
        ({"labels": tuple("abcdefghié")}, "label"),
        ({"labels": tuple(range(1, 11))}, "class"),
        ({"task": "regression", "target_scale": np.arange(10), "kind": "mean"}, "values"),
    ],
)
def test_outputs_are_the_stored_labels_or_values(
    ram_build, model, images, tmp_path, fields, output, binary
):
    decoder = replace(model.pipeline.decoder, **fields)
    model = replace(model, pipeline=replace(model.pipeline, decoder=decoder))
    model.save(file := tmp_path / "labelled.safetensors")
    with (
        run_daemon(ram_build, ReferenceDevice(ram_build), file) as address,
        triton.InferenceServerClient(address) as client,
    ):
        client.load_model("hwgen")
        assert output in [
            tensor["name"] for tensor in client.get_model_metadata("hwgen")["outputs"]
        ]
        result = call_infer(
            client, images[:40], outputs=[triton.InferRequestedOutput(output, binary)]
        )
    values = [v.decode() if isinstance(v, bytes) else v for v in result.as_numpy(output).tolist()]
    assert values == decoder.predict(model.scores(images[:40])).tolist()


def test_readiness_follows_the_device(ram_build, model, images):
    device = ReferenceDevice(ram_build)
    with run_daemon(ram_build, device, check_interval_seconds=0.02) as address:
        device.is_disconnected = True
        wait_until(lambda: get_route(address, "/v2/health/ready")[0] == 503)
        status, fields, _ = post_request(address, *encode_request(images))
        assert (status, "no hwgen core" in fields["error"]) == (503, True)
        device.power_up()
        device.is_disconnected = False
        wait_until(lambda: get_route(address, "/v2/health/ready")[0] == 200)
        np.testing.assert_array_equal(
            post_request(address, *encode_request(images))[2], model.scores(images)
        )


def test_requests_stop_waiting_on_a_device_that_keeps_timing_out(rom_build, images):
    device = ReferenceDevice(rom_build)
    device.events.extend(["timeout"] * 2 + [None] + ["timeout"] * 10)
    with run_daemon(rom_build, device, check_interval_seconds=600) as address:
        statuses = [post_request(address, *encode_request(images[:1]))[0] for _ in range(6)]
    assert (statuses, len(device.events)) == ([503, 200, 503, 503, 503, 503], 7)


def test_the_daemon_exits_when_the_device_does_not_recover(rom_build):
    device = ReferenceDevice(rom_build)
    settings = DaemonSettings(port=0, check_interval_seconds=0.02, device_timeout_seconds=0.1)
    with open_listener(settings) as listener, Driver(rom_build, device) as driver:
        daemon = Daemon(InferenceService(driver, settings, None))
        with pytest.raises(DeviceError, match="did not recover"):
            daemon.serve_on(listener, lambda: setattr(device, "is_disconnected", True))


def test_a_swap_falls_between_requests(ram_build, model, other_model, images, tmp_path):
    file, images, stop = tmp_path / "next.safetensors", images[:8], threading.Event()
    models_by_scores = {
        candidate.scores(images).tobytes(): candidate for candidate in (model, other_model)
    }

    def identify_served_model():
        return models_by_scores[post_request(address, *encode_request(images))[2].tobytes()]

    def send_requests():
        while not stop.is_set():
            identify_served_model()

    with (
        run_daemon(ram_build, ReferenceDevice(ram_build, other_model), file) as address,
        triton.InferenceServerClient(address) as client,
        ThreadPoolExecutor(3) as pool,
    ):
        client_futures = [pool.submit(send_requests) for _ in range(3)]
        try:
            for current in (other_model, model, other_model):
                current.save(file)
                client.load_model("hwgen")
                assert identify_served_model() is current
            file.write_bytes(file.read_bytes()[:-9])
            with pytest.raises(InferenceServerException, match="not a model file"):
                client.load_model("hwgen")
            assert identify_served_model() is other_model
        finally:
            stop.set()
        for future in client_futures:
            future.result()
        assert get_metric(address, "hwgen_model_swaps_total") == 3


def test_eight_clients_get_their_own_results_despite_device_failures(ram_build, model, images):
    device = ReferenceDevice(ram_build)
    device.events.extend(draw_device_events(1000))
    with run_daemon(ram_build, device) as address:
        outcomes = run_clients(
            address, images, model.scores(images), client_count=8, request_count=800
        )
        assert get_metric(address, "hwgen_requests_total", status="200") == outcomes["correct"]
        assert get_metric(address, "hwgen_card_resets_total") >= 3
        assert get_metric(address, "hwgen_queued_requests") == 0
    assert outcomes.keys() <= {"correct", "malformed", "device failed"}
    assert outcomes.total() == 800
    assert outcomes["correct"] > 700 and outcomes["malformed"] > 20
