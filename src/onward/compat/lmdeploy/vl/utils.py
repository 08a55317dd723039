"""Reading and encoding images. The module's name is LMDeploy's."""

import base64
import io
import os

import PIL.Image
import PIL.ImageFile

from onward._frontends.scripts.images import open_picture

__all__ = ["encode_image_base64", "load_image"]

_Source = str | os.PathLike[str] | PIL.Image.Image


def load_image(image_url: _Source) -> PIL.Image.Image:
    """An RGB image from a path, or from an http(s), file or data URL. Raises if there is none."""
    PIL.ImageFile.LOAD_TRUNCATED_IMAGES = True  # as LMDeploy does; Pillow has no switch for one image
    picture = image_url if isinstance(image_url, PIL.Image.Image) else open_picture(os.fspath(image_url))
    return picture.convert("RGB")


def encode_image_base64(image: _Source, format: str = "PNG") -> str:
    load_image(image).save(file := io.BytesIO(), format)
    return base64.b64encode(file.getvalue()).decode()
