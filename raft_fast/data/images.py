"""Finds or fetches the image that a row names."""

import base64
import hashlib
import io
import os
import re
import unicodedata
from pathlib import Path
from typing import Any
from urllib.parse import quote

from PIL import Image

from raft_fast.batch.images import MAX_IMAGE_BYTES, image_suffixes, open_image
from raft_fast.errors import CannotGoOn, UserError
from raft_fast.store.files import cache_root, write_whole

_IMAGE_FOLDER = re.compile("image|img|figure|photo|pic", re.IGNORECASE)
_TIMEOUT_SECONDS = 30
_CACHE_ADVICE = "to keep images elsewhere, set XDG_CACHE_HOME"
_BASE64_IMAGE = re.compile(
    r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR|Qk|SUkqA|TU0AK)[A-Za-z0-9+/=\s]{64,}"
)  # by their first bytes


def cache_folder() -> Path:
    return cache_root() / "images"


def _format_of(content: bytes) -> str:
    """Returns a name such as "png". Refuses bytes that are too many, or no image."""
    if len(content) > MAX_IMAGE_BYTES:
        raise UserError(f"the image is over the limit of {MAX_IMAGE_BYTES:,} bytes")
    try:
        return str(open_image(io.BytesIO(content)).format).lower()
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"the image cannot be read: {str(error).partition(' <')[0]}") from None


def _write_in_cache(path: Path, content: bytes) -> None:
    try:
        if not path.is_file() or path.stat().st_size != len(content):
            write_whole(path, content)
    except (OSError, UserError) as error:
        raise CannotGoOn(f"{error}; {_CACHE_ADVICE}") from None


def _cached(content: bytes) -> Path:
    """Returns a file in the cache that holds an embedded image, named by its digest."""
    path = cache_folder() / f"{hashlib.sha256(content).hexdigest()}.{_format_of(content)}"
    _write_in_cache(path, content)
    return path


def _fetch_image(url: str) -> bytes:
    """Returns the image's bytes. Refuses a reply that is too large, cut short, or no image, such as an error page."""
    import http.client
    import urllib.request

    try:
        request = urllib.request.Request(quote(url, safe="%/:=&?~#+!$,;'@()*[]"), headers={"User-Agent": "raft-fast"})
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            content: bytes = response.read(MAX_IMAGE_BYTES + 1)
            _format_of(content)
            if response.length:
                raise UserError("the reply is cut short")
    except (OSError, ValueError, http.client.HTTPException, UserError) as error:
        raise UserError(f"image {url} cannot be fetched: {error}") from None
    return content


def downloaded(url: str) -> Path:
    """Returns the image's file in the cache. A URL is fetched once, so that a resumed run sees the same image."""
    name = hashlib.sha256(url.encode(errors="replace")).hexdigest()
    suffix = Path(url.partition("?")[0]).suffix.lower()
    if suffix in image_suffixes():
        name += suffix
    path = cache_folder() / name
    if not os.path.isfile(path):  # noqa: PTH113 (Path's raises for a cache that cannot be entered)
        _write_in_cache(path, _fetch_image(url))
    return path


def copy_out_of_cache(folder: Path, image: Path) -> Path:
    """Returns the image, or a copy in `folder` if it is in the cache: a file that we write must not depend on that."""
    if image.parent != cache_folder():
        return image
    copy = folder / "images" / image.name
    if not copy.is_file():
        write_whole(copy, image.read_bytes())
    return copy


class ImageFinder:
    def __init__(self, may_download: bool) -> None:
        self._may_download = may_download
        self._roots: dict[Path, list[Path]] = {}

    def __call__(self, image: Any, folder: Path) -> Path | str:
        """Takes what a row gives for an image, and returns its path, or a URL that is still to be fetched."""
        if isinstance(image, dict):
            image = image.get("bytes") or image.get("path") or image.get("url")
        if isinstance(image, bytes):
            return _cached(image)
        if isinstance(image, Path):
            return folder / image
        if not isinstance(image, str) or not (name := image.strip()):
            raise UserError("an image must be a path, a URL or bytes")
        if name.startswith("data:") or _BASE64_IMAGE.fullmatch(name):
            try:
                return _cached(base64.b64decode(name.rpartition(",")[2]))
            except ValueError as error:
                raise UserError(f"the image is not valid base64: {error}") from None
        if re.match("(?i)https?://", name):
            if not self._may_download:
                raise UserError(f"image {name[:200]} is a URL, which is fetched only with --download-images")
            return name
        try:
            return self._find(name.removeprefix("file://").replace("\\", "/"), folder)
        except OSError as error:
            raise UserError(f"image {name[:200]} cannot be read: {error.strerror}") from None

    def _find(self, name: str, folder: Path) -> Path:
        """Published sets name an image without the folder that holds it. The first one found settles that for all."""
        if folder not in self._roots:
            inner = (path for path in sorted(folder.iterdir()) if _IMAGE_FOLDER.search(path.name) and path.is_dir())
            self._roots[folder] = [folder, *inner, *folder.resolve().parents[:2]]
        roots, names = self._roots[folder], [name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))]
        if re.match("[A-Za-z]:/", name):  # from another machine, so only its end can be here
            names = [name.split("/", depth)[-1] for depth in range(1, name.count("/") + 1)]
        for candidate in dict.fromkeys(names):
            if found := [root for root in roots if (root / candidate).exists()]:
                if found[0] != folder and len(found) > 1:
                    raise UserError(f"image {name} is in both {found[0]} and {found[1]}; put the folder in its path")
                if not Path(candidate).is_absolute():
                    self._roots[folder] = found[:1]
                return found[0] / candidate
        return roots[0] / name
