import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hwgen_common.errors import HwgenError
from hwgen_host.inputs import read_inputs
from hwgen_host.pipeline import Decoder, Encoder, Pipeline

PIXELS = np.random.default_rng(0).integers(256, size=(3, 4, 6), dtype=np.uint8)


def create_pipeline(shape):
    return Pipeline.for_images(shape, 2, flat=True, encoder=Encoder("bits", 8), decoder=Decoder())


GREY, COLOUR = create_pipeline((1, 4, 6)), create_pipeline((3, 4, 6))


def read_pixels(inputs, pipeline=GREY):
    return pipeline.encode(read_inputs(inputs, pipeline).samples).ravel().tolist()


@pytest.mark.parametrize("mode", ["L", "P", "LA", "RGB", "RGBA"])
def test_a_grey_image_in_any_mode(tmp_path, mode):
    Image.fromarray(PIXELS[0]).convert(mode).save(tmp_path / "a.PNG")
    assert read_pixels(tmp_path / "a.PNG") == PIXELS[0].ravel().tolist()


def test_16_bit_rotated_and_colour_images(tmp_path):
    Image.fromarray(PIXELS[0].astype(np.uint16) * 257).save(tmp_path / "16bit.png")
    exif = Image.Exif()
    exif[0x0112] = 6  # rotate 90 degrees clockwise
    Image.fromarray(np.rot90(PIXELS[0])).save(tmp_path / "rotated.png", exif=exif)
    assert (
        read_pixels(tmp_path / "16bit.png")
        == read_pixels(tmp_path / "rotated.png")
        == PIXELS[0].ravel().tolist()
    )

    channels_last = PIXELS.transpose(1, 2, 0)
    Image.fromarray(channels_last).save(tmp_path / "colour.bmp")
    for inputs in (tmp_path / "colour.bmp", channels_last, channels_last[None], PIXELS):
        assert read_pixels(inputs, COLOUR) == PIXELS.ravel().tolist()


def test_arrays_directories_and_lists_keep_their_order(tmp_path):
    for index, image in enumerate(PIXELS):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    (tmp_path / "._0.png").write_text("macOS leaves these")
    np.save(tmp_path / "one.npy", PIXELS[0])
    np.savez(tmp_path / "two.npz", PIXELS[1:].reshape(2, -1))
    np.savez(tmp_path / "set.npz", x_train=PIXELS[:1], x_test=PIXELS, y_test=[4, 5, 6])
    for inputs in (tmp_path, tmp_path / "set.npz", [tmp_path / "one.npy", tmp_path / "two.npz"]):
        assert read_pixels(inputs) == PIXELS.ravel().tolist()
    assert read_inputs(tmp_path / "set.npz", GREY).labels.tolist() == [4, 5, 6]
    assert read_inputs(tmp_path, GREY).image_names == [f"{tmp_path}/{n}.png" for n in range(3)]


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("a.npy", lambda path: None, "no such file"),
        ("a.npy", lambda path: path.write_text("1,2"), "damaged"),
        ("a.npy", lambda path: np.save(path, np.array([{}])), "damaged"),
        ("a.npy", lambda path: np.save(path, PIXELS[:0]), "no samples"),
        ("a.npy", lambda path: np.save(path, PIXELS[..., 1:]), "shape"),
        ("a.npy", lambda path: np.save(path, PIXELS * np.nan), "NaN"),
        ("a.npz", lambda path: np.savez(path, a=PIXELS, b=PIXELS), "keep one array"),
        ("a.npz", lambda path: np.savez(path, x=PIXELS, y=[1]), "labels"),
        ("a.txt", lambda path: path.write_text("1,2"), "another format"),
        ("a.png", lambda path: Image.new("L", (9, 9)).save(path), "9 wide"),
        ("a.png", lambda path: Image.new("L", (4, 6)).save(path), "shape"),
        ("a.png", lambda path: Image.new("RGBA", (6, 4)).save(path), "transparent"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, write, cause):
    write(tmp_path / name)
    with pytest.raises(HwgenError, match=f"{name}.*{cause}"):
        read_inputs(tmp_path / name, GREY)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=400)
@given(
    st.sampled_from(["npy", "npz", "png", "jpg", "tif", "gif", "bmp", "pgm"]),
    st.floats(0, 1),
    st.binary(max_size=3),
    st.booleans(),
)
def test_a_damaged_file_is_read_or_refused(tmp_path, suffix, position, patch, truncate):
    path = tmp_path / f"a.{suffix}"
    savers = {"npy": np.save, "npz": np.savez}
    savers.get(suffix, lambda path, pixels: Image.fromarray(pixels).save(path))(path, PIXELS[0])
    data = path.read_bytes()
    start = int(position * len(data))
    path.write_bytes(data[:start] + patch + (b"" if truncate else data[start + len(patch) :]))
    try:
        assert len(read_pixels(path)) == 24
    except HwgenError as error:
        assert path.name in str(error)
