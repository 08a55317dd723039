"""How a row is recognised on a resume.

Job folders store these values. Any change to them would redo every row of every unfinished job, so
the forms below are fixed: a new part may be added, but only for rows that have it.
"""

import json
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

from onward._data.inputs.shapes import Ask
from onward._protocol.rows import IMAGE_BITS, IMAGE_MASK

_REQUEST_BYTES = (64 - IMAGE_BITS) // 8


def of_prompt(prompt: str) -> int:
    """Equal to `of_ask` for a row that has nothing else."""
    return _hash(b"prompt:" + prompt.encode())


def of_ask(ask: Ask, image_sizes: Sequence[int | None]) -> int:
    parts = {
        "prompt": ask.prompt,
        "messages": ask.messages,
        "completion": ask.completion,
        "images": ask.images,
        "continuations": ask.continuations,
        "params": ask.params.sampling,
        "adapter": ask.adapter,
        "tools": ask.params.tools,
        "extra": ask.params.extra,
        "prompt_ids": ask.prompt_ids,
        "logprobs": ask.params.logprobs,
        "top_logprobs": ask.params.top_logprobs,
    }
    parts = {name: part for name, part in parts.items() if part}
    if ask.prompt and len(parts) == 1:
        return of_prompt(ask.prompt)
    return _hash(b"request:" + _canonical(parts)) | _of_sizes(image_sizes)


def of_bad_row(fields: bytes, message: str) -> int:
    return _hash(b"bad:" + _canonical([json.loads(fields), message]))


def _of_sizes(sizes: Sequence[int | None]) -> int:
    if None in sizes or not any(sizes):
        return 0
    return (_hash(b"sizes:" + _canonical(sizes)) >> IMAGE_BITS) % IMAGE_MASK + 1


def _canonical(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), default=bytes.hex).encode()


def _hash(data: bytes) -> int:
    return int.from_bytes(blake2b(data, digest_size=_REQUEST_BYTES).digest(), "big") << IMAGE_BITS
