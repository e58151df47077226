from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hwgen import HwgenError
from hwgen.data import load_calibration_samples, load_dataset, load_test_split, select_subset
from hwgen.data.csv_tables import read_table
from hwgen.data.fitting import fit_decoder, fit_pipeline
from hwgen_host.inputs import read_inputs
from hwgen_host.inputs.feature_tables import read_feature_table
from hwgen_host.pipeline import Decoder, Encoder

FEATURES = [[1234.5, -0.25], [2.0, 1000.0], [3.5, 7.0]]
LABELS = ["cat", "dog", "cat"]


@pytest.mark.parametrize(
    "text",
    [
        "mass,Tilt X,label\n1234.5,-0.25,cat\n2,1e3,dog\n3.5,7,cat\n",
        "\ufeffSurvey;;\r\n\r\nMASS;tilt_x;Class\r\n1.234,5;−0,25;cat\r\n2;1.000;dog \r\n3,5;7;cat",
        'id,species,mass,tilt-x,\n1,cat,"1,234.5",-.25,\n# note\n2,dog,2,"1,000",\n3,cat,3.5,7,\n',
        "mass;tilt_x;label\n1234.500;-0.250;cat\n2.000;1000.000;dog\n3.500;7.000;cat\n",
        "mass,tilt_x,kind,notes\n1234.5,-0.25,cat,checked\n2,1000,dog,\n3.5,7,cat,\n",
        "\tmass\ttilt x\ty\n0\t1 234.5\t-0.25\tcat\n1\t2\t1000\tdog\n2\t3.5\t7\tcat\n",
    ],
)
def test_a_table_is_read_as_people_save_it(tmp_path, text):
    (tmp_path / "t.csv").write_text(text, newline="")
    table = read_feature_table(tmp_path / "t.csv")
    assert (table.features.tolist(), table.labels.tolist()) == (FEATURES, LABELS)
    assert table.feature_names == ("mass", "tilt_x")


def test_composed_and_decomposed_accents_are_one_label(tmp_path):
    (tmp_path / "t.csv").write_text("a,label\n1,us\u00e9\n2,use\u0301\n", encoding="utf-8")
    assert read_feature_table(tmp_path / "t.csv").labels.tolist() == ["us\u00e9"] * 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b,label\n1,,cat\n2,3,dog\n", "line 2: b must be a number.*:ignore=b"),
        ("a,b,label\n1,2,cat\n2,nan,dog\n", "line 3: b must be a number"),
        ("a,b,label\n1,2,cat\n2,3\n4,5,dog\n", "line 3: the row has 2 cells"),
        ('a,b,label\n1,"2,500",cat\n', "line 2: the mark in '2,500'"),
        ("a;b;label\n1;800;cat\n2;28.264;dog\n", "line 3: the mark in '28.264'"),
        ("a,b,label\n1,2,cat\n2,3,Cat\n", "line 3: label has both 'cat' and 'Cat'"),
        ("a,b,label\n1,2,cat\n2,3,?\n", "line 3: label is missing"),
        ("a,b,label\n1,2,cat\n1,2,Total\n", "line 3: 'Total' looks like a summary"),
        ("a,b,price\n1,2,3\n", "t.csv:label=price"),
        ("x,y,z\n1,2,3\n", "no single column named label"),
        ("a,a,label\n1,2,3\n", "two a columns"),
        ("a,split,label\n1,dev,3\n", "split must be train or test"),
        ("a,b,label\n", "no data rows"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(HwgenError, match=cause):
        load_dataset(tmp_path / "t.csv")


def write_rows(path, header, rows):
    path.write_text("\n".join(",".join(map(str, row)) for row in [header, *rows]))
    return path


def test_a_table_is_split_whatever_the_order_of_its_rows_and_columns(tmp_path):
    rows = [(index, index * 7 % 11, "ab"[index < 10]) for index in range(50)]
    first = load_dataset(write_rows(tmp_path / "1.csv", "uvy", rows))
    second = load_dataset(write_rows(tmp_path / "2.csv", "yvu", [row[::-1] for row in rows[::-1]]))
    assert first.labels == ("a", "b") and np.bincount(first.y_test).tolist() == [8, 2]
    assert sorted(first.x_test[..., 0].ravel()) == sorted(second.x_test[..., 1].ravel())
    assert not set(first.x_test[..., 0].ravel()) & set(first.x_train[..., 0].ravel())
    assert len(load_test_split(f"{tmp_path}/1.csv:test=0.5")[0]) == 25

    pipeline = replace(
        fit_pipeline(first, steps=1, flat=True), decoder=fit_decoder(first, "sum", 1)
    )
    inputs = read_inputs(write_rows(tmp_path / "4.csv", "zvyu", [(9, 1, "b", 2)]), pipeline)
    assert (inputs.samples.tolist(), inputs.labels.tolist()) == ([[2, 1]], [1])
    with pytest.raises(HwgenError, match="has no v column"):
        read_inputs(write_rows(tmp_path / "3.csv", "uwy", rows), pipeline)


def test_a_table_can_give_its_own_split_and_regression_targets(tmp_path):
    rows = [(1, 0.5, 2, "train", "n"), (2, 1.5, 4, "Test", "n"), (3, 2.5, 6, "train", "n")]
    path = write_rows(tmp_path / "t.csv", ["a", "p", "q", "split", "note"], rows)
    dataset = load_dataset(f"{path}:label=p+q,ignore=note")
    assert (dataset.task, dataset.classes, dataset.y_test.tolist()) == ("regression", 2, [[1.5, 4]])
    assert load_dataset(f"{path}:label=q,ignore=note", task="regression").y_test.tolist() == [[4]]
    write_rows(tmp_path / "train.csv", ["a", "b", "label"], [(1, 2, 0), (3, 4, 1)])
    write_rows(tmp_path / "test.csv", ["label", "b", "a"], [(1, 6, 5)])
    assert load_dataset(tmp_path).x_test.ravel().tolist() == [5, 6]


@pytest.mark.parametrize("name", ["bit_pos", "Bits", "stuck bit", "bitindex", "bti"])
def test_a_near_miss_of_an_optional_column_is_refused(tmp_path, name):
    path = write_rows(tmp_path / "t.csv", ["layer", name, "note", "habitat"], [(1, 2, 3, 4)])
    with pytest.raises(HwgenError, match="name it bit"):
        read_table(path, ["layer"], ["bit"])
    assert len(read_table(path, ["layer"], ["step"])) == 1


def write_images(root, sizes):
    for name, size in sizes.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", size, 200 if "dog" in name else 90).save(root / name)


def test_a_directory_of_images_by_class(tmp_path):
    names = [f"{label}/{index}.png" for label in ("dog", "cat") for index in range(5)]
    write_images(tmp_path / "all", dict.fromkeys(names, (8, 6)))
    (tmp_path / "all/dog").rename(tmp_path / "dogs")
    (tmp_path / "all/dog").symlink_to(tmp_path / "dogs")
    dataset = load_dataset(tmp_path / "all")
    assert dataset.labels == ("cat", "dog") and dataset.x_train.shape == (8, 1, 6, 8)
    assert dataset.x_test[:, 0, 0, 0].tolist() == [90, 200] and dataset.y_test.tolist() == [0, 1]

    sizes = {"train/cat/a.png": (9, 9), "train/dog/a.bmp": (30, 20), "val/dog/a.png": (7, 7)}
    write_images(root := tmp_path / "split", sizes)
    with pytest.raises(HwgenError, match=r"is 20x30.*size=32x32"):
        load_dataset(root)
    Image.new("RGB", (5, 5), "red").save(root / "val/dog/b.png")
    dataset = load_dataset(f"{root}:size=6x8")
    assert dataset.x_test[:, :, 0, 0].tolist() == [[200] * 3, [255, 0, 0]]
    pipeline = fit_pipeline(dataset, steps=1, flat=True, encoder=Encoder("bits", 4))
    np.testing.assert_array_equal(read_inputs(root / "val/dog", pipeline).samples, dataset.x_test)
    with pytest.raises(HwgenError, match="must hold every image as CLASS/FILE"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("labels", "class_count"),
    [([0, 1, 2], 3), ([1, 2, 3], 3), ([-1, 1], 2), ([2019, 2020], 2), ([3, 5], 6), ("bca", 3)],
)
def test_labels_come_back_as_they_were_given(labels, class_count):
    y = np.array(list(labels) * 5)
    x = np.arange(len(y))[:, None] * 1.0
    dataset = load_dataset((x, y.astype(object)))
    assert dataset.classes == class_count and dataset.name == "arrays"
    for candidate in (dataset, dataset.with_class_count(len(labels))):
        decoder = fit_decoder(candidate, "mean", 1.0)
        expected = y[candidate.x_test.ravel().astype(int)]
        assert decoder.predict(np.eye(candidate.classes)[candidate.y_test]).tolist() == list(
            expected
        )
        np.testing.assert_array_equal(decoder.index_labels(expected), candidate.y_test)


def test_a_model_with_no_labels_takes_indices_or_counts_from_one():
    assert Decoder().index_labels(np.array([3.0, 1, 2]), 3).tolist() == [2, 0, 1]
    assert Decoder().index_labels(np.array([3, 1, 2]), 4).tolist() == [3, 1, 2]
    assert Decoder().index_labels(np.eye(3)[[2, 0]], 3).tolist() == [2, 0]
    with pytest.raises(HwgenError, match="from 0 to 3, and the model has only 3 classes"):
        Decoder().index_labels(np.arange(4), 3)
    with pytest.raises(HwgenError, match="'cow' is none of the model's: 'cat', 'dog'"):
        Decoder(labels=("cat", "dog")).index_labels(np.array(["cow"]))


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.integers(1, 60), st.integers(0, 2))
def test_a_subset_represents_every_class_in_any_order(sizes, count, order):
    y = np.repeat(np.arange(len(sizes)), sizes)
    cyclic = np.argsort(np.concatenate([np.arange(size) for size in sizes]), kind="stable")
    y = [y, y[cyclic], np.random.default_rng(0).permutation(y)][order]
    indices = select_subset(y, count)
    assert len(set(indices)) == len(indices) == min(count, len(y))
    if count >= len(sizes):
        counts = np.bincount(y[indices], minlength=len(sizes))
        assert counts.min() >= 1
        assert abs(counts - np.array(sizes) * len(indices) / len(y)).max() < len(sizes)


def test_calibration_samples_keep_their_axes_and_represent_cyclic_data(tmp_path):
    x = (np.arange(600) % 10).reshape(-1, 1, 1) * np.ones((4, 3))
    np.savez(tmp_path / "x.npz", x_train=x)
    for source in (x, (x,), tmp_path / "x.npz", (x, x[:, 0, 0])):
        samples, _ = load_calibration_samples(source, samples=60)
        assert samples.shape == (60, 4, 3) and len(np.unique(samples)) == 10
