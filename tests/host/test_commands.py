"""`run`, `load` and `serve` on the RTL itself, under Verilator."""

import json
import signal
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import hwgen
from hwgen.cli.main import main
from support.clients import encode_request, read_response, send_request
from support.host import create_image_model


def invoke_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_run_agrees_with_the_reference(ram_build, model, other_model, images, tmp_path):
    expected = model.scores(images)
    np.savez(tmp_path / "set.npz", x=images, y=expected.argmax(axis=1))
    scores = tmp_path / "scores.npy"
    result = invoke_command("run", ram_build, tmp_path / "set.npz", "--scores", scores, "--json")
    assert json.loads(result.stdout) == {"predictions": expected.argmax(1).tolist(), "accuracy": 1}
    np.testing.assert_array_equal(np.load(scores), expected)

    Image.fromarray(images[3, 0]).save(image_file := tmp_path / "a shoe.png")
    assert (
        invoke_command("run", ram_build, image_file).stdout
        == f"{expected[3].argmax()}\t{image_file}\n"
    )

    hwgen.run(ram_build, images, model=other_model, scores=scores)
    np.testing.assert_array_equal(np.load(scores), other_model.scores(images))


def test_load_reads_every_row_back(ram_build, other_model, tmp_path):
    other_model.save(file := tmp_path / "new.safetensors")
    arguments = ["load", ram_build, "--device", "verilator", "--json"]
    own_result, new_result = (
        json.loads(invoke_command(*arguments, *options).stdout) for options in (["--quick"], [file])
    )
    assert (
        own_result["rows_checked"]
        < own_result["rows"]
        == new_result["rows"]
        == new_result["rows_checked"]
    )
    assert own_result["contents_hash"] != new_result["contents_hash"]


def test_errors_are_one_line(rom_build, ram_build, images, tmp_path):
    np.save(file := tmp_path / "x.npy", images)
    create_image_model(hidden=17).save(wider := tmp_path / "wider.safetensors")
    for arguments, cause in [
        (["run", tmp_path, file], "not a build directory"),
        (["run", rom_build, file, "--path", tmp_path], "is for the devices xdma"),
        (["run", rom_build, file, "--device", "xdma", "--path", tmp_path / "x"], "No such file"),
        (["run", rom_build, file, "--scores", file], "is an input"),
        (["run", ram_build, file, "--model", wider], "build"),
        (["load", rom_build, "--device", "verilator"], "fault_masks='ram'"),
        (
            [
                "run",
                rom_build,
                file,
                "--device",
                "uart",
                "--path",
                tmp_path / "x",
                "--inject-faults",
                "saf:0.1",
            ],
            "for the device verilator",
        ),
        (["serve", rom_build, "--token-file", file], "x.npy"),
    ]:
        result = invoke_command(*arguments)
        assert result.exit_code and cause in result.stderr and result.stderr.count("\n") == 1
    np.testing.assert_array_equal(np.load(file), images)


@pytest.mark.timeout(300)
def test_serve_swaps_on_sighup_and_drains_on_sigterm(
    ram_build, model, other_model, images, tmp_path
):
    model.save(file := tmp_path / "served.safetensors")
    arguments = ["serve", ram_build, "--model", file, "--port", "0", "--json"]
    # Importing torch would now fail.
    script = "import sys; sys.modules['torch'] = None; from hwgen.cli.main import main; main()"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    body, headers = encode_request(images)
    with subprocess.Popen([sys.executable, "-c", script, *arguments], **pipes) as daemon:
        try:
            address = json.loads(daemon.stdout.readline())["url"].removeprefix("http://")
            assert address.startswith("127.0.0.1:")
            with closing(HTTPConnection(address, timeout=60)) as client:
                np.testing.assert_array_equal(
                    send_request(client, body, headers)[2], model.scores(images)
                )
                other_model.save(file)
                daemon.send_signal(signal.SIGHUP)
                assert "serving the model" in daemon.stderr.readline()

                # "100 Continue" shows that the daemon has accepted the request before the signal.
                expect_headers = {"Content-Length": str(len(body)), "Expect": "100-continue"}
                client.request("POST", "/v2/models/hwgen/infer", None, headers | expect_headers)
                assert client.sock.recv(100).startswith(b"HTTP/1.1 100")
                daemon.terminate()
                with pytest.raises(subprocess.TimeoutExpired):
                    daemon.wait(0.5)
                client.send(body)
                scores = read_response(client.getresponse())[2]
            np.testing.assert_array_equal(scores, other_model.scores(images))
            assert (daemon.wait(60), daemon.stderr.read()) == (0, "")
        finally:
            daemon.kill()
