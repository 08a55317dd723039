"""The images that scripts pass, as the images of requests."""

import base64
import io
import os
import urllib.request
from pathlib import Path
from typing import Any

import PIL.Image

from onward._data.inputs.image_references import locate
from onward._protocol.deadline import within
from onward._protocol.requests import Image
from onward._protocol.results import ErrorCode, RowError

_SILENCE_LIMIT_S = 10.0  # LMDeploy's
_FETCH_LIMIT_S = 600.0
_MAX_UNCOMPRESSED_PIXELS = 16_000_000  # 48 MB; larger ones are worth the wait for PNG
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def is_picture(value: object) -> bool:
    return isinstance(value, PIL.Image.Image)


def open_picture(source: str) -> PIL.Image.Image:
    """From a path, or from an http(s), file or data URL. It is decoded on first use."""
    if source.startswith(("http://", "https://")):
        from onward._engines.http.web import fetch  # aiohttp takes a fifth of a second to import

        # In another thread, since a notebook runs an event loop in this one.
        data = within(_FETCH_LIMIT_S, lambda: fetch(source, _SILENCE_LIMIT_S))
    elif source.startswith(("file://", "data:")):
        with urllib.request.urlopen(source) as file:
            data = file.read()
    else:
        data = Path(source).read_bytes()
    return PIL.Image.open(io.BytesIO(data))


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
