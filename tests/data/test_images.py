import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from raft_fast.batch.images import inspect_image, load_image


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
def test_a_rotated_photo_is_upright(tmp_path, suffix):
    stored = Image.new("RGB", (400, 200), "black")
    stored.paste("white", (0, 0, 200, 200))
    exif = Image.Exif()
    exif[0x0112] = 6  # shown turned clockwise, which puts the left half on top
    path = tmp_path / f"photo.{suffix}"
    stored.save(path, exif=exif)
    image, described = load_image(path), inspect_image(path)
    assert image.size == (described.width, described.height) == (200, 400)
    assert image.getpixel((100, 50))[0] > 240 and image.getpixel((100, 350))[0] < 15


@pytest.mark.parametrize(
    ("stored", "name", "options", "colour"),
    [
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "a.png", {}, (255, 255, 255)),
        (Image.new("LA", (4, 4), (0, 128)), "a.png", {}, (127, 127, 127)),
        (Image.new("P", (4, 4), 0), "a.png", {"transparency": 0}, (255, 255, 255)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "a.jpg", {}, (255, 0, 0)),
        (Image.new("L", (4, 4), 90), "a.png", {}, (90, 90, 90)),
        (Image.fromarray(np.full((4, 4), 90 * 257, np.uint16)), "a.png", {}, (90, 90, 90)),
    ],
)
def test_every_mode_becomes_the_rgb_that_a_viewer_shows(tmp_path, stored, name, options, colour):
    stored.save(tmp_path / name, **options)
    assert load_image(tmp_path / name).getpixel((1, 1)) == colour


def test_an_image_is_known_by_its_content(tmp_path):
    for name, colour in (("a", "red"), ("copy", "red"), ("b", "blue")):
        Image.new("RGB", (4, 4), colour).save(tmp_path / f"{name}.png")
    assert (
        inspect_image(tmp_path / "a.png") == inspect_image(tmp_path / "copy.png") != inspect_image(tmp_path / "b.png")
    )


@pytest.mark.parametrize(
    ("values", "kind", "greys"),
    [
        ([0, 0.2, 1], np.float32, [0, 51, 255]),
        ([0, 100, 200], np.float32, [0, 100, 200]),
        ([np.nan, 1, 5], np.float32, [0, 0, 255]),
        ([0, 819, 4095], np.uint16, [0, 51, 255]),
        ([0, 100, 200], np.int32, [0, 100, 200]),
        ([0, 200_000, 1_000_000], np.int32, [0, 51, 255]),
        ([-1000, -600, 1000], np.int32, [0, 51, 255]),
        ([0, 0, 0], np.float32, [0, 0, 0]),
    ],
)
def test_wide_grey_is_scaled_to_8_bits(tmp_path, values, kind, greys):
    Image.fromarray(np.array([values], kind)).save(tmp_path / "a.tiff")
    assert np.asarray(load_image(tmp_path / "a.tiff"))[0, :, 0].tolist() == greys


def test_a_heic_photo_is_read_upright(tmp_path):
    stored = Image.new("RGB", (128, 64), "black")
    stored.paste("white", (0, 0, 64, 64))
    stored.getexif()[0x0112] = 6
    pytest.importorskip("pillow_heif").register_heif_opener()
    stored.save(path := tmp_path / "photo.heic", exif=stored.getexif().tobytes())
    image, described = load_image(path), inspect_image(path)
    assert image.size == (described.width, described.height) == (64, 128)
    assert image.getpixel((32, 20))[0] > 240 and image.getpixel((32, 100))[0] < 15


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_with_a_mistyped_tag_is_turned_as_a_clean_one_is(tmp_path, orientation):
    tags = [struct.pack("<HHII", 274, 3, 1, orientation), struct.pack("<HHI4s", 282, 2, 3, b"96")]  # a text as dpi
    stored = Image.effect_noise((24, 16), 80).convert("RGB")
    for name, n_tags in (("clean.jpg", 1), ("odd.jpg", 2)):
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, n_tags) + b"".join(tags[:n_tags]) + bytes(4)
        stored.save(tmp_path / name, exif=exif)
    with Image.open(tmp_path / "clean.jpg") as clean:
        assert np.array_equal(load_image(tmp_path / "odd.jpg"), ImageOps.exif_transpose(clean))


def png_of_one_row(values):
    header = struct.pack(">IIBBBBB", len(values), 1, 16, {3: 2, 4: 6}[values.shape[1]], 0, 0, 0)
    content = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(b"\0" + values.astype(">u2").tobytes()), b"IEND"):
        content += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return content


def tiff_of_one_row(values, is_deflated=False):
    pixels = values.astype("<u2").tobytes()
    pixels = zlib.compress(pixels) if is_deflated else pixels
    tags = {256: len(values), 257: 1, 258: 16, 259: 8 if is_deflated else 1, 262: 2, 273: 110, 277: 3, 279: len(pixels)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + pixels


@pytest.mark.parametrize("white", [4095, 65535])
@pytest.mark.parametrize("kind", ["png", "png with alpha", "tiff", "deflated tiff"])
def test_colour_in_16_bits_is_scaled_as_grey_is(tmp_path, kind, white):
    colours = np.array([[255, 7, 0], [51, 100, 201]])
    values = (colours * white / 255).round()
    if kind == "png with alpha":
        values = np.column_stack([values, [65535, 65535]])
    content = png_of_one_row(values) if "png" in kind else tiff_of_one_row(values, "deflated" in kind)
    (tmp_path / "scan").write_bytes(content)
    assert np.asarray(load_image(tmp_path / "scan"))[0].tolist() == colours.tolist()
