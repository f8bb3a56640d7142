"""An image file: checking it without keeping its pixels, and loading it as RGB."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from raft_fast.errors import UserError

MAX_IMAGE_BYTES = 256_000_000  # Pillow bounds the pixels

_TURNED_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations
# Not all that Pillow knows: for EPS, which is a program, it would run Ghostscript.
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF"
_HEIF_SUFFIXES = ".heic", ".heif", ".hif"
_WHITES = 255, 4095, 65535  # of 8, 12 and 16 bits
_DARKEST = 1 / 16  # of white; an image that is nowhere brighter looks black


def image_suffixes() -> set[str]:
    return {*_HEIF_SUFFIXES, *(suffix for suffix, kind in Image.registered_extensions().items() if kind in _FORMATS)}


def open_image(file: Path | io.BytesIO) -> Image.Image:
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
            size = image.size
            is_reduced = image.draft(None, (64, 64)) is not None  # a JPEG decodes much faster at a small scale
            image.load()
            width, height = size if is_reduced else image.size
            if image.getexif().get(ExifTags.Base.Orientation) in _TURNED_SIDEWAYS:
                width, height = height, width
    return ImageFile(path, hashlib.sha256(content).hexdigest(), width, height)


def _as_8_bits(image: Image.Image) -> Image.Image:
    """Scales grey that is stored as wide integers or floats, which Pillow would clip at 255.

    White is the first of 1 (for floats), 255, 4095 and 65535 that no value exceeds. An image that fits none of them,
    or would look black, is stretched from its lowest value to its highest. What is not finite becomes black.
    """
    import numpy as np  # here, since --help would wait for it

    values = np.asarray(image, np.float64)
    is_finite = np.isfinite(values)
    lowest, highest = (values[is_finite].min(), values[is_finite].max()) if is_finite.any() else (0, 0)
    black, white = 0, next((top for top in ((1, *_WHITES) if image.mode == "F" else _WHITES) if highest <= top), 0)
    if lowest < highest and (lowest < 0 or not white or highest < white * _DARKEST):
        black, white = lowest, highest
    scaled = (np.where(is_finite, values, black) - black) * 255 / ((white or highest) - black)
    return Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))


def load_image(path: Path) -> Image.Image:
    """Returns upright 8-bit RGB, with white behind what is transparent."""
    with _reading(path), open_image(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")):
            image = _as_8_bits(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
