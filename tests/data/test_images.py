import numpy as np
import pytest
from PIL import Image

from raft_fast.data.images import inspect_image, load_image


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
