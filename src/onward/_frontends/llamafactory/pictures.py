"""Images, at the size that the original gives them."""

import math

import PIL.Image

_MIN_SIDE_PIXELS = 28  # one of Qwen2-VL's merged patches
_MAX_ASPECT, _CUT_ASPECT = 200, 180  # its processor refuses more than the first


def fit_for_qwen(picture: PIL.Image.Image, min_pixels: int, max_pixels: int) -> PIL.Image.Image:
    if picture.width * picture.height > max_pixels:
        picture = _scaled(picture, max_pixels)
    if picture.width * picture.height < min_pixels:
        picture = _scaled(picture, min_pixels)
    picture = picture.convert("RGB")
    picture = picture.resize((max(picture.width, _MIN_SIDE_PIXELS), max(picture.height, _MIN_SIDE_PIXELS)))
    width, height = picture.size
    if width > height * _MAX_ASPECT:
        return picture.resize((height * _CUT_ASPECT, height))
    return picture.resize((width, width * _CUT_ASPECT)) if height > width * _MAX_ASPECT else picture


def _scaled(picture: PIL.Image.Image, pixels: int) -> PIL.Image.Image:
    factor = math.sqrt(pixels / (picture.width * picture.height))
    return picture.resize((max(1, int(picture.width * factor)), max(1, int(picture.height * factor))))
