"""The parts of a request that both libraries spell nearly as OpenAI does."""

import json
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from onward._frontends.scripts.images import image_of
from onward._protocol.paths import expand_home
from onward._protocol.requests import Image, Message, Sampling

T = TypeVar("T")

REST_OF_CONTEXT = 2**31  # as `max_tokens`, which engines cut to the room that is left
SEED_RANGE = 2**63

_IMAGE_PARTS = ("image_url", "image_data", "image_pil", "image", "input_image")
_TEXT_PARTS = ("text", "input_text", "output_text")


def sampling_of(**values: Any) -> Sampling:
    """Raises ValueError. Scripts pass NumPy's numbers as readily as Python's."""
    try:
        return msgspec.convert(msgspec.to_builtins(values, enc_hook=lambda value: value.item()), Sampling)
    except msgspec.ValidationError as error:
        raise ValueError(f"A sampling setting is wrong: {error}.") from None


def token_ids_of(ids: Iterable[Any]) -> tuple[int, ...]:
    return tuple(map(operator.index, ids))


def adapter_of(name: str | os.PathLike[str]) -> str:
    """A folder is made absolute, since the script may change its working folder."""
    path = Path(expand_home(name))
    return str(path.absolute()) if path.is_dir() else os.fspath(name)


def schema_of(schema: Any) -> dict[str, Any]:
    """From a dict, JSON text or a pydantic model."""
    schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
    return dict(json.loads(schema) if isinstance(schema, str) else schema)


def one_each(given: T | Sequence[T], count: int, name: str) -> list[T]:
    """A setting that may be one for all the prompts, or one for each."""
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise ValueError(f"There are {count} prompts, but {name} is a list of {len(given)}.")
    return list(given)


def conversation_of(messages: Iterable[Any]) -> tuple[list[Message], tuple[Image, ...]]:
    """Copies the turns, since scripts go on changing theirs. Raises RowError for a damaged image."""
    turns, images = [], list[Image]()
    for message in messages:
        if not isinstance(message, Mapping) or "role" not in message:
            raise ValueError(f"A message must be a dict with a role and content, not {message!r:.100}.")
        content = message.get("content")
        if isinstance(content, list | tuple):
            content = [_part_of(part, images) for part in content]
        elif not isinstance(content, str | None):
            raise ValueError(f"A message's content must be text or a list of parts, not {content!r:.100}.")
        turns.append({**message, "content": content})
    return turns, tuple(images)


def _part_of(part: Any, images: list[Image]) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = part.get("type") or next((name for name in _IMAGE_PARTS if name in part), "text")
    if kind in _TEXT_PARTS:
        return {"type": "text", "text": part["text"]}
    if kind not in _IMAGE_PARTS:
        raise NotImplementedError(f"Onward takes text and images, but a message has a part of type {kind!r}.")
    value = next((part[name] for name in (*_IMAGE_PARTS, "url", "data") if name in part), None)
    if isinstance(value, Mapping):
        if options := sorted(value.keys() - {"url", "data", "detail"}):
            raise NotImplementedError(f"Onward cannot apply {options[0]} to one image. Resize it instead.")
        value = value.get("url", value.get("data"))
    images.append(image_of(value))
    return {"type": "image"}
