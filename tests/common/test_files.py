import errno
import json
import multiprocessing
import os
import signal
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.numpy

from hwgen_common import files
from hwgen_common.errors import HwgenError
from hwgen_common.files import check_output_file, write_atomically, write_directory_atomically
from hwgen_common.formats import manifest
from hwgen_common.formats.model_file import write_model_file

FILE_TYPES = {
    "model": files.MODEL_FILE_TYPE,
    "graph": files.NIR_FILE_TYPE,
    "scores.npy": files.SCORES_FILE_TYPE,
    "page": files.HTML_FILE_TYPE,
    "map.csv": files.create_csv_file_type("a map", ["layer", "fault"]),
    "map.npz": files.create_npz_file_type("a map", r"\w+/mask"),
    "result": files.create_json_file_type("a result", ["luts"]),
}


def test_an_existing_output_must_have_the_type_that_is_written(tmp_path):
    write_model_file(tmp_path / "model", {}, {"a": np.zeros(3)})
    with h5py.File(tmp_path / "graph", "w") as graph, h5py.File(tmp_path / "spikes", "w") as spikes:
        graph["node"] = graph["version"] = spikes["labels"] = 1
    np.save(tmp_path / "scores.npy", np.zeros((2, 3), np.float32))
    np.save(tmp_path / "images.npy", np.zeros((2, 3), np.uint8))
    np.savez(tmp_path / "map.npz", **{"dense1/mask": [1]})
    np.savez(tmp_path / "data.npz", x_train=[1])
    safetensors.numpy.save_file({"hwgen": np.zeros(3)}, tmp_path / "weights")
    (tmp_path / "page").write_text("<!DOCTYPE html>")
    (tmp_path / "map.csv").write_bytes(b"layer,fault\r\n1,SA0\r\n")
    (tmp_path / "annotated.csv").write_text("layer,fault,note\n")
    (tmp_path / "result").write_text('{"luts": 1}')
    for path in list(tmp_path.iterdir()):
        for name, file_type in FILE_TYPES.items():
            if name == path.name:
                check_output_file(path, file_type)
            else:
                with pytest.raises(HwgenError, match=f"is not {file_type.description[:8]}"):
                    check_output_file(path, file_type)
    (tmp_path / "empty").touch()
    check_output_file(tmp_path / "empty", files.MODEL_FILE_TYPE)


def test_an_input_is_recognised_under_any_name(tmp_path):
    (path := tmp_path / "a:b.npz").write_text("data")
    (tmp_path / "symlink").symlink_to(path)
    (tmp_path / "hardlink").hardlink_to(path)
    for argument in (path, f"{path}:samples=3", tmp_path / "symlink", str(tmp_path / "hardlink")):
        with pytest.raises(HwgenError, match="is an input"):
            check_output_file(path, inputs=[None, "saf:0.3", np.zeros(2), argument])
    check_output_file(path, inputs=["x" * 5000, "~nobody-here/a", tmp_path])


def test_a_failed_write_gives_one_line_and_keeps_the_previous_file(tmp_path):
    (path := tmp_path / "out").write_text("previous")
    with pytest.raises(HwgenError, match=r"^cannot write .*out: No space left on device$"):
        with write_atomically(path) as temporary_path:
            temporary_path.write_text("partial")
            raise OSError(errno.ENOSPC, "a library's\nlong message")
    assert read_tree(tmp_path) == {"out": "previous"}


def read_tree(directory):
    assert not list(directory.rglob(".hwgen-*"))
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {
        str(path.relative_to(directory)): path.read_text()
        for path in paths
        if path.name != "manifest.json"
    }


def read_manifest(directory):
    path = directory / "manifest.json"
    return json.loads(path.read_text()) if path.exists() else {}


def generate(directory, contents, force=False, hashed=True, on_staged=lambda: None):
    with write_directory_atomically(
        directory, read_generated_files=read_manifest, force=force
    ) as staging_directory:
        hashes = {"manifest.json": None}
        for name, text in contents.items():
            (staging_directory / name).parent.mkdir(exist_ok=True)
            (staging_directory / name).write_text(text)
            hashes[name] = files.compute_file_hash(staging_directory / name) if hashed else None
        (staging_directory / "manifest.json").write_text(json.dumps(hashes))
        on_staged()


@pytest.mark.parametrize("hashed", [True, False])
def test_edited_files_are_kept_unless_forced(tmp_path, hashed):
    directory = tmp_path / "design"
    generate(directory, {"rtl/a.v": "1", "rtl/b.v": "1", "c": "1"}, hashed=hashed)
    for name in ("rtl/a.v", "rtl/b.v", "notes"):
        (directory / name).write_text("edited")
        os.utime(directory / name, (time.time() + 60,) * 2)
    before = read_tree(tmp_path)
    with pytest.raises(HwgenError, match=r"edited: rtl/a.v, rtl/b.v;"):
        generate(directory, {"rtl/a.v": "2", "c": "2"})
    for name in ("notes", "notes/a"):
        with pytest.raises(HwgenError, match="notes is not listed"):
            generate(directory, {name: "2"}, force=True)
    assert read_tree(tmp_path) == before
    generate(directory, {"rtl/a.v": "2"}, force=True)
    assert read_tree(directory) == {"rtl/a.v": "2", "notes": "edited"}


def test_concurrent_writers_are_serialised(tmp_path):
    def write_version(version):
        contents = {f"only{version}": "", "shared": str(version)}
        generate(tmp_path / "design", contents, on_staged=lambda: time.sleep(0.01))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write_version, range(12)))
    tree = read_tree(tmp_path)
    assert set(tree) == {"design/shared", f"design/only{tree['design/shared']}"}


def kill_writer(directory, rename_count):
    """Replace version 1 by version 2, and die after `rename_count` renames, or before any."""
    generate(directory, {"a": "1", "b": "1", "old": "1"})
    (directory / "notes").write_text("mine")

    def run_until_killed():
        def kill():
            os.kill(os.getpid(), signal.SIGKILL)

        remaining = [os.replace] * (rename_count or 0)
        Path.replace = lambda *paths: remaining.pop()(*paths) if remaining else kill()
        on_staged = kill if rename_count is None else lambda: None
        generate(directory, {"a": "2", "b": "2"}, on_staged=on_staged)

    process = multiprocessing.get_context("fork").Process(target=run_until_killed)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert (directory / "manifest.json").exists() == (rename_count is None)


@pytest.mark.parametrize("rename_count", [None, 0, 1, 2])
def test_the_next_writer_recovers_from_a_killed_one(tmp_path, rename_count):
    kill_writer(tmp_path / "design", rename_count)
    generate(tmp_path / "design", {"a": "3"})
    assert read_tree(tmp_path) == {"design/a": "3", "design/notes": "mine"}


@pytest.mark.parametrize("rename_count", [0, 1, 2])
def test_the_next_reader_completes_the_renames_of_a_killed_writer(tmp_path, rename_count):
    kill_writer(tmp_path / "design", rename_count)
    # These tests' manifest is no design's, so it is found and then refused.
    with pytest.raises(HwgenError, match=r"format.version"):
        manifest.read_manifest(tmp_path / "design")
    assert read_tree(tmp_path) == {"design/a": "2", "design/b": "2", "design/notes": "mine"}
    assert set(read_manifest(tmp_path / "design")) == {"a", "b", "manifest.json"}


def test_recovery_keeps_a_file_that_was_edited_after_the_kill(tmp_path):
    kill_writer(directory := tmp_path / "design", 1)
    (directory / "b").write_text("edited")
    for recover in (manifest.read_manifest, lambda path: generate(path, {"b": "3"})):
        with pytest.raises(HwgenError, match="after a build was interrupted: b;"):
            recover(directory)
    (directory / "b").rename(directory / "edited")
    generate(directory, {"b": "3"})
    assert read_tree(directory) == {"b": "3", "edited": "edited", "notes": "mine"}
