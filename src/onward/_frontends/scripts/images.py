"""The images that scripts pass, as the images of requests."""

import base64
import io
import os
import urllib.request
from pathlib import Path
from typing import Any

import PIL.Image

from onward._data.inputs.image_references import locate
from onward._protocol.requests import Image
from onward._protocol.results import ErrorCode, RowError
from onward._protocol.version import VERSION

_FETCH_TIMEOUT_S = 10.0  # LMDeploy's
_MAX_UNCOMPRESSED_PIXELS = 16_000_000  # 48 MB; larger ones are worth the wait for PNG
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def is_picture(value: object) -> bool:
    return isinstance(value, PIL.Image.Image)


def open_picture(source: str) -> PIL.Image.Image:
    """From a path, or from an http(s), file or data URL. It is decoded on first use."""
    if not source.startswith(("http://", "https://", "file://", "data:")):
        return PIL.Image.open(io.BytesIO(Path(source).read_bytes()))
    request = urllib.request.Request(source, headers={"User-Agent": f"onward/{VERSION}"})
    with urllib.request.urlopen(request, timeout=_FETCH_TIMEOUT_S) as reply:
        return PIL.Image.open(io.BytesIO(reply.read()))


def image_of(value: Any) -> Image:
    """From a picture, an array of pixels, a path or a URL. Raises RowError for a damaged picture."""
    if isinstance(value, str | os.PathLike):
        return Image(locate(os.fspath(value), None)[0])
    if not is_picture(value):
        if not hasattr(value, "__array_interface__"):
            raise TypeError(f"An image must be a PIL image, a path or a URL, not {type(value).__name__}.")
        value = PIL.Image.fromarray(value)
    try:
        return Image(_data_url(value))
    except (OSError, ValueError) as error:  # Pillow reads the file only now
        raise RowError(ErrorCode.BAD_IMAGE, f"the image cannot be decoded: {error}") from None


def _data_url(picture: PIL.Image.Image) -> str:
    """Uncompressed where it can be, since even a replayed call must encode its images to be recognised."""
    picture = picture if picture.mode in _PNG_MODES else picture.convert("RGB")
    is_plain = picture.mode == "RGB" and picture.width * picture.height <= _MAX_UNCOMPRESSED_PIXELS
    kind = "ppm" if is_plain else "png"
    picture.save(file := io.BytesIO(), kind, compress_level=1)
    return f"data:image/{kind};base64,{base64.b64encode(file.getbuffer()).decode()}"
