"""Finds a sample's images, and decodes them within limits."""

import base64
import io
import urllib.parse
import urllib.request
import warnings
from collections.abc import Iterable, Mapping
from http.client import HTTPException
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from optimus_fx.errors import DataError
from optimus_fx.words import in_bytes

MAX_IMAGE_BYTES = 64 << 20
MAX_IMAGE_PIXELS = 64_000_000
MAX_SAMPLE_PIXELS = 256_000_000
_FETCH_SECONDS = 30
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF"  # none runs another program

Located = dict[str, Any]  # has a "path", and "bytes" unless the image is read from there


def locate(source: Any, folder: Path, may_fetch: bool) -> Located:
    """A `source` is a path from `folder`, a URL, or bytes as Parquet holds them."""
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path")
    if isinstance(source, bytes):
        return _embedded("in the file", source)
    if not isinstance(source, str) or not (source := source.strip()):
        raise DataError(f"an image must be a path, not {str(source)[:40]!r}")
    scheme = source.partition(":")[0].lower()
    try:
        if scheme == "data":
            return _embedded("in the file", base64.b64decode(source.partition(",")[2]))
        if scheme in ("http", "https"):
            return _embedded(source, _fetch(source, may_fetch))
        if scheme == "file":
            source = urllib.request.url2pathname(urllib.parse.urlsplit(source).path)
        return {"path": str(_existing(source, folder)), "bytes": None}
    except DataError:
        raise
    except (OSError, ValueError, RuntimeError, HTTPException) as error:
        raise DataError(f"the image {source[:200]} cannot be read: {error}") from None


def _fetch(url: str, may_fetch: bool) -> bytes:
    if not may_fetch:
        raise DataError(f"the image {url[:200]} is a URL. Download it, or pass --fetch-urls")
    with urllib.request.urlopen(url, timeout=_FETCH_SECONDS) as response:
        return response.read(MAX_IMAGE_BYTES + 1)


def _existing(source: str, folder: Path) -> Path:
    paths = [folder / Path(text).expanduser() for text in (source, source.replace("\\", "/"))]
    if (path := next(filter(Path.is_file, paths), None)) is None:
        raise DataError(f"the image {paths[0]} is missing")
    _check_size(str(path), path.stat().st_size)
    return path.absolute()


def _embedded(name: str, data: bytes) -> Located:
    _check_size(name, len(data))
    return {"path": name, "bytes": data}


def _check_size(name: str, size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise DataError(f"the image {name} is over the limit of {in_bytes(MAX_IMAGE_BYTES)}")


def decode(images: Iterable[Located]) -> list[Image.Image]:
    """Returns them upright and in RGB, as transformers loads images for inference."""
    decoded, pixels = [], 0
    for located in images:
        name, data = located["path"], located["bytes"]
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                opened = Image.open(name if data is None else io.BytesIO(data), formats=_formats())
            with opened as image:
                pixels += image.width * image.height
                _check_pixels(name, image.size, pixels)
                decoded.append(ImageOps.exif_transpose(image).convert("RGB"))
        except DataError:
            raise
        except Image.DecompressionBombError:
            raise DataError(f"the image {name} is over {MAX_IMAGE_PIXELS:,} pixels") from None
        except Image.UnidentifiedImageError:
            kinds = ", ".join(_formats())
            raise DataError(f"the image {name} is broken, or is none of {kinds}") from None
        except Exception as error:  # a decoder may raise anything
            raise DataError(f"the image {name} is broken: {error}") from None
    return decoded


def _formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _check_pixels(name: str, size: tuple[int, int], in_sample: int) -> None:
    if size[0] * size[1] > MAX_IMAGE_PIXELS:
        raise DataError(
            f"the image {name}, {size[0]}x{size[1]}, is over {MAX_IMAGE_PIXELS:,} pixels"
        )
    if in_sample > MAX_SAMPLE_PIXELS:
        raise DataError(f"its images together are over {MAX_SAMPLE_PIXELS:,} pixels")
