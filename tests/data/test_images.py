import contextlib
import gzip
import hashlib
import io
import struct
import tarfile
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hwgen import HwgenError
from hwgen.data import downloads, load_dataset, load_test_split, load_train_split
from hwgen.data.sources import SAMPLE_PATH
from hwgen_host.inputs import checks

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 5, 4), np.uint8)
LABELS = np.array([3, 0, 1, 2, 1, 0], np.uint8)


def encode_idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


MNIST = {
    "train-images-idx3-ubyte": encode_idx(IMAGES),
    "train-labels-idx1-ubyte": encode_idx(LABELS),
    "t10k-images-idx3-ubyte": encode_idx(IMAGES[:2]),
    "t10k-labels-idx1-ubyte": encode_idx(LABELS[:2]),
}
GZIPPED = {f"{name}.gz": gzip.compress(content) for name, content in MNIST.items()}


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def assert_loads_test_mnist(source):
    data = load_dataset(source)
    np.testing.assert_array_equal(data.x_train, IMAGES[:, None])
    assert data.y_train.tolist() == LABELS.tolist() and data.y_test.tolist() == [3, 0]
    assert data.classes == 4 and not data.temporal


def test_the_sample_is_small_and_its_splits_share_no_image():
    data = load_dataset("sample")
    assert SAMPLE_PATH.stat().st_size < 4_000_000
    assert data.x_train.shape == (7000, 1, 28, 28) and data.x_test.shape == (1000, 1, 28, 28)
    assert not set(map(bytes, data.x_train)) & set(map(bytes, data.x_test))
    assert data.y_test[:5].tolist() == [9, 2, 1, 1, 6]  # as the official test labels begin


@pytest.mark.parametrize(
    "contents",
    [
        MNIST,
        GZIPPED,
        {f"MNIST/raw/{name}": content for name, content in (MNIST | GZIPPED).items()},
        {name.replace("-idx", ".idx"): content for name, content in MNIST.items()},
    ],
)
def test_idx_files_load_under_their_common_names(contents, tmp_path):
    assert_loads_test_mnist(write_files(tmp_path / "my data [1]", contents))


def test_archives_load_without_unpacking(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for name, content in GZIPPED.items():
            archive.writestr(f"data/{name}", content)
    with tarfile.open(tmp_path / "all.tgz", "w:gz") as archive:
        archive.add(write_files(tmp_path / "plain", MNIST), "mnist")
    assert_loads_test_mnist(tmp_path / "all.zip")
    assert_loads_test_mnist(tmp_path / "all.tgz")


def test_one_split_needs_only_its_own_files_and_subsets_are_stratified(tmp_path):
    write_files(tmp_path, {name: content for name, content in MNIST.items() if "train" in name})
    assert load_train_split(f"{tmp_path}:samples=4")[1].tolist() == [3, 0, 1, 2]
    with pytest.raises(HwgenError, match="lacks t10k-images"):
        load_test_split(tmp_path)


@given(
    st.sampled_from([*MNIST, *GZIPPED]), st.integers(0, 40), st.binary(max_size=4), st.booleans()
)
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, name, offset, noise, truncate):
    contents = dict(GZIPPED if name in GZIPPED else MNIST)
    original = contents[name]
    contents[name] = (
        original[:offset] + noise + (b"" if truncate else original[offset + len(noise) :])
    )
    with contextlib.suppress(HwgenError):
        data = load_dataset(write_files(tmp_path_factory.mktemp("damaged"), contents))
        assert data.x_train.size == IMAGES.size and len(data.y_test) == 2


def test_cifar_records_are_planes_after_their_labels(tmp_path):
    pixels = np.arange(3072) // 1024 * 100 + np.arange(3072) % 32
    record = pixels.astype(np.uint8).tobytes()
    ten = {f"data_batch_{n}.bin": bytes([n]) + record for n in range(1, 6)}
    data = load_dataset(write_files(tmp_path / "10", ten | {"test_batch.bin": b"\x09" + record}))
    assert data.y_train.tolist() == [1, 2, 3, 4, 5] and data.x_test[0, 2, 7, 5] == 205
    hundred = dict.fromkeys(["train.bin", "test.bin"], bytes([19, 99]) + record)
    assert load_dataset(write_files(tmp_path / "100", hundred)).classes == 100
    with pytest.raises(HwgenError, match="CIFAR-10 and CIFAR-100"):
        load_dataset(tmp_path)
    with pytest.raises(HwgenError, match="a pickle"):
        load_dataset(write_files(tmp_path / "python", {"data_batch_1": b"\x80\x02"}))


def test_tiny_imagenet_tests_on_its_validation_images(tmp_path):
    def encode_jpeg(mode, colour):
        Image.new(mode, (64, 64), colour).save(content := io.BytesIO(), "JPEG")
        return content.getvalue()

    contents = {
        "wnids.txt": b"n02\nn01\n",
        "train/n01/images/n01_0.JPEG": encode_jpeg("L", 90),
        "train/n02/images/n02_0.JPEG": encode_jpeg("RGB", "red"),
        "val/images/val_0.JPEG": encode_jpeg("RGB", "blue"),
        "val/val_annotations.txt": b"val_0.JPEG\tn02\t0\t0\t9\t9\n",
    }
    data = load_dataset(write_files(tmp_path, contents))
    assert data.y_train.tolist() == [0, 1] and data.y_test.tolist() == [1]
    np.testing.assert_allclose(data.x_train[:, :, 0, 0], [[90] * 3, [255, 0, 0]], atol=2)


@pytest.mark.parametrize(
    ("saved", "extra", "loaded", "temporal"),
    [
        ((7,), {}, (1, 1, 7), False),
        ((5, 4), {}, (1, 5, 4), False),
        ((5, 4, 3), {}, (3, 5, 4), False),
        ((3, 5, 4), {}, (3, 5, 4), False),
        ((9, 2, 5, 4), {}, (9, 2, 5, 4), True),
        ((9, 4), {"temporal": True}, (9, 4), True),
    ],
)
def test_npz_shapes(saved, extra, loaded, temporal, tmp_path):
    x, y = np.ones((6, *saved)), LABELS[:, None]
    np.savez(tmp_path / "d.npz", x_train=x, y_train=y, x_test=x, y_test=y, **extra)
    data = load_dataset(tmp_path / "d.npz")
    assert data.x_test.shape == (6, *loaded) and data.temporal == temporal
    assert data.x_test.dtype.kind == "f" and data.y_test.shape == (6,)


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"x_test": np.array([print] * 6)}, "not numbers"),
        ({"x_test": IMAGES * np.nan}, "NaN"),
        ({"x_test": IMAGES[:, :3]}, "shape"),
        ({"y_test": np.ones((6, 2))}, "one class per sample"),
        ({"y_test": LABELS - 0.5}, "real numbers"),
        ({"y_test": LABELS[:5]}, "needs 6 labels"),
        ({"y_test": None}, "lacks y_test"),
    ],
)
def test_a_bad_npz_is_named(changed, cause, tmp_path):
    arrays = {"x_train": IMAGES, "y_train": LABELS, "x_test": IMAGES, "y_test": LABELS} | changed
    np.savez(tmp_path / "d.npz", **{key: item for key, item in arrays.items() if item is not None})
    with pytest.raises(HwgenError, match=cause):
        load_dataset(tmp_path / "d.npz")


@pytest.mark.parametrize(
    ("source", "cause"),
    [("mnits", "no data set"), ("sample:frames=3", "event"), ("sample:samples=0", "1 or more")],
)
def test_a_bad_source_is_named(source, cause):
    with pytest.raises(HwgenError, match=cause):
        load_dataset(source)


def test_sizes_past_the_limit_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "MAX_BYTES", 100)
    for source in (write_files(tmp_path, GZIPPED), "sample"):
        with pytest.raises(HwgenError, match="above the limit"):
            load_dataset(source)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves the test files as `mnist`, and lists the paths that were requested."""
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    served = write_files(tmp_path / "served", GZIPPED)
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=served)) as http:
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        digests = {name: hashlib.md5(content).hexdigest() for name, content in GZIPPED.items()}
        url = f"http://127.0.0.1:{http.server_port}/"
        monkeypatch.setitem(downloads.DOWNLOADS, "mnist", downloads.Download(url, digests))
        monkeypatch.setenv("HWGEN_DATA", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield requests
        http.shutdown()


def test_a_name_is_fetched_once_and_a_corrupt_copy_again(server, tmp_path):
    assert_loads_test_mnist("MNIST")
    assert_loads_test_mnist("mnist")
    assert len(server) == 4
    (tmp_path / "cache" / "mnist" / "t10k-labels-idx1-ubyte.gz").write_bytes(b"corrupt")
    assert_loads_test_mnist("mnist")
    assert len(server) == 5


def test_a_wrong_or_missing_download_is_not_kept(server, tmp_path):
    first = tmp_path / "served" / "train-images-idx3-ubyte.gz"
    first.write_bytes(b"other")
    with pytest.raises(HwgenError, match="checksum"):
        load_dataset("mnist")
    first.unlink()
    with pytest.raises(HwgenError, match="cannot fetch"):
        load_dataset("mnist")
    assert not list((tmp_path / "cache" / "mnist").iterdir())
