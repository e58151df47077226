"""HTTP clients of the daemon."""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

INFER_PATH = "/v2/models/hwgen/infer"


def encode_request(samples, datatype="UINT8", **fields):
    """Return the body and the headers of a binary inference request."""
    tensor = {
        "name": "input",
        "shape": samples.shape,
        "datatype": datatype,
        "parameters": {"binary_data_size": samples.nbytes},
    }
    fields["parameters"] = {"binary_data_output": True} | fields.get("parameters", {})
    header = json.dumps({"inputs": [tensor], **fields}).encode()
    return header + samples.tobytes(), {"Inference-Header-Content-Length": str(len(header))}


def send_request(connection, body, headers=None, path=INFER_PATH):
    """Post on an `http.client` connection. Return the status, the JSON and any binary scores."""
    connection.request("POST", path, body, headers or {})
    return read_response(connection.getresponse())


def post_request(address, *request, **options):
    with closing(HTTPConnection(address, timeout=120)) as connection:
        return send_request(connection, *request, **options)


def read_response(response):
    body = response.read()
    json_length = int(response.getheader("Inference-Header-Content-Length", len(body)))
    fields, scores = json.loads(body[:json_length] or "{}"), None
    if json_length < len(body):
        shape = fields["outputs"][0]["shape"]
        scores = np.frombuffer(body, "<f4", shape[0] * shape[1], json_length).reshape(shape)
    return response.status, fields, scores


def get_route(address, path, **headers):
    """Return the status and the text of a GET request."""
    with closing(HTTPConnection(address, timeout=60)) as connection:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def get_metric(address, name, **labels):
    families = text_string_to_metric_families(get_route(address, "/metrics")[1])
    samples = (sample for family in families for sample in family.samples)
    return sum(sample.value for sample in samples if (sample.name, sample.labels) == (name, labels))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def draw_device_events(count, seed=0):
    """For `ReferenceDevice`: a timeout in about 1 exchange of 50, and a restart in 1 of 500."""
    events = np.random.default_rng(seed).choice([None, "timeout"], count, p=[0.98, 0.02])
    events[100::500] = "power"
    return events.tolist()


def run_clients(address, images, expected, client_count, request_count, seed=0):
    """Count the outcomes. Any but `correct`, `malformed`, `busy` or `device failed` is a bug."""

    def run_client(client_index):
        rng, outcomes = np.random.default_rng([seed, client_index]), Counter()
        with closing(HTTPConnection(address, timeout=60)) as connection:
            for index in range(request_count // client_count):
                indices = rng.integers(len(images), size=rng.integers(1, 9))
                request_id = f"{client_index}/{index}"
                body, headers = encode_request(images[indices], id=request_id)
                if is_malformed := rng.random() < 0.05:
                    body = body[: rng.integers(len(body))] if index % 2 else rng.bytes(len(body))
                status, fields, scores = send_request(connection, body, headers)
                if status == 200 and not is_malformed:
                    has_own_id = fields["id"] == request_id
                    is_correct = has_own_id and np.array_equal(scores, expected[indices])
                    outcomes["correct" if is_correct else "wrong"] += 1
                else:
                    allowed = {429: "busy", 503: "device failed"}
                    allowed |= {400: "malformed"} if is_malformed else {}
                    is_allowed = status in allowed and fields.get("error")
                    outcomes[allowed[status] if is_allowed else f"unexpected {status}"] += 1
        return outcomes

    with ThreadPoolExecutor(client_count) as pool:
        return sum(pool.map(run_client, range(client_count)), Counter())
