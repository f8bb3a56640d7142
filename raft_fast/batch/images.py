"""An image file: checking it without keeping its pixels, and loading it as RGB."""

import hashlib
import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile as PillowFile

from raft_fast.errors import UserError

MAX_IMAGE_BYTES = 256_000_000  # Pillow bounds the pixels

_TURN_OF_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TURNED_SIDEWAYS = (5, 6, 7, 8)
# Not all that Pillow knows: for EPS, which is a program, it would run Ghostscript.
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF"
_HEIF_SUFFIXES = ".heic", ".heif", ".hif"
_WHITES = 255, 4095, 65535  # of 8, 12 and 16 bits
_16_BIT_COLOUR = re.compile(r"(RGB[AX]?|[RGBA]);16([BLN])")  # Pillow's raw modes, with their byte order
_DARKEST = 1 / 16  # of white; an image that is nowhere brighter looks black


def image_suffixes() -> set[str]:
    """Returns the file suffixes of the formats that are read."""
    suffixes = set(_HEIF_SUFFIXES)
    for suffix, kind in Image.registered_extensions().items():
        if kind in _FORMATS:
            suffixes.add(suffix)
    return suffixes


def open_image(file: Path | io.BytesIO) -> PillowFile:
    """Opens an image in one of the formats that are read, without decoding its pixels."""
    Image.init()
    try:
        return Image.open(file, formats=[kind for kind in _FORMATS if kind in Image.OPEN])
    except UnidentifiedImageError:
        from pillow_heif import register_heif_opener  # here, since only such photos need it

        register_heif_opener()
        return Image.open(file, formats=["HEIF"])


@dataclass(frozen=True)
class ImageFile:
    """Two files with the same bytes are the same image."""

    path: Path = field(compare=False)
    digest: str
    width: int  # once upright
    height: int


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turns Pillow's errors into a message that names the file."""
    try:
        yield
    except UnidentifiedImageError:
        raise UserError(f"image {path} is not in a format that is read: {', '.join(_FORMATS)}") from None
    except (OSError, EOFError, SyntaxError, ValueError, RuntimeError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise UserError(f"image {path} cannot be read: {cause}") from None


def inspect_image(path: Path) -> ImageFile:
    """Returns the size and digest. Decodes the file, so that a damaged one is found before training."""
    with _reading(path):
        if path.stat().st_size > MAX_IMAGE_BYTES or not path.is_file():
            raise UserError(f"image {path} is not a file of at most {MAX_IMAGE_BYTES:,} bytes")
        content = path.read_bytes()
        with open_image(io.BytesIO(content)) as image:
            width, height = image.size
            is_reduced = image.draft(None, (64, 64)) is not None  # a JPEG decodes much faster at a small scale
            image.load()
            if not is_reduced:
                width, height = image.size  # loading turns a TIFF upright
            if image.getexif().get(ExifTags.Base.Orientation) in _TURNED_SIDEWAYS:
                width, height = height, width
    return ImageFile(path, hashlib.sha256(content).hexdigest(), width, height)


def _black_and_white(lowest: float, highest: float, is_float: bool) -> tuple[float, float]:
    """Returns the stored values that become black and white.

    White is the first of 1 (for floats), 255, 4095 and 65535 that no value exceeds. An image that fits none of them,
    or would look black, is stretched from its lowest value to its highest.
    """
    whites = (1, *_WHITES) if is_float else _WHITES
    white = min((top for top in whites if highest <= top), default=highest)
    fits = lowest >= 0 and highest <= whites[-1]
    looks_black = highest < white * _DARKEST
    if lowest < highest and (looks_black or not fits):
        return lowest, highest
    return 0, white


def _as_8_bits(stored: Any) -> Image.Image:
    """Scales an array of wide integers or floats, which Pillow would clip. What is not finite is black."""
    import numpy as np  # here, since --help would wait for it

    values = stored.astype(np.float64)
    is_finite = np.isfinite(values)
    finite = values[is_finite] if is_finite.any() else np.zeros(1)
    black, white = _black_and_white(finite.min(), finite.max(), is_float=stored.dtype.kind == "f")
    scaled = (np.where(is_finite, values, black) - black) * 255 / (white - black)
    return Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))


def upright(image: Image.Image) -> Image.Image:
    """Returns a copy that is turned as the EXIF tag says. Pillow's own call fails if any other tag is mistyped."""
    image.load()  # which turns a TIFF, and drops its tag
    turn = _TURN_OF_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    turned = image.copy() if turn is None else image.transpose(turn)
    turned.info.pop("exif", None)
    return turned


def _low_bytes(path: Path) -> Image.Image | None:
    """Returns the low bytes of 16-bit colour, or None for any other image.

    Pillow keeps only the high byte of each value, so the file is decoded in the other byte order.
    """
    with open_image(path) as image:
        tiles = []
        for tile in image.tile:
            raw_mode, *others = tile.args if isinstance(tile.args, tuple) else [tile.args]
            match = _16_BIT_COLOUR.fullmatch(str(raw_mode))
            if not match:
                return None
            order = sys.byteorder[0].upper() if match[2] == "N" else match[2]
            swapped = match[1] + (";16L" if order == "B" else ";16B")
            tiles.append(tile._replace(args=(swapped, *others)))
        image.tile = tiles
        return upright(image) if tiles else None


def load_image(path: Path) -> Image.Image:
    """Returns upright 8-bit RGB, with white behind what is transparent."""
    import numpy as np

    with _reading(path), open_image(path) as stored:
        image = upright(stored)
        if image.mode.startswith(("I", "F")):
            image = _as_8_bits(np.asarray(image))
        elif low := _low_bytes(path):
            values = np.asarray(image).astype(np.uint16) * 256 + np.asarray(low)
            scaled = _as_8_bits(values[..., :3])
            if image.mode == "RGBA":
                scaled.putalpha(_as_8_bits(values[..., 3]))
            image = scaled
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
