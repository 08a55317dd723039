"""One piece of an OpenAI reply, with the fields that the servers have added to it."""

import json
import math
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from onward._engines.http.refusals import ErrorInReply, RetryableError

# JSON's integers have no limit, but an outcome travels as MessagePack, whose integers do.
Int32 = Annotated[int, Meta(ge=-(2**31), le=2**31)]


class Function(Struct):
    name: str | None = None
    arguments: str | None = None


class ToolCall(Struct):
    index: int | None = None
    id: str | None = None
    function: Function | None = None


class Part(Struct):
    """Mistral gives a reasoning model's content in these."""

    text: str | None = None
    thinking: "list[Part] | None" = None


class Delta(Struct):
    content: str | list[Part] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    gen_tokens: list[Int32] | None = None  # LMDeploy 0.12


class Token(Struct):
    token: str | None = None
    id: Int32 | None = None  # llama.cpp
    logprob: float | None = None
    top_logprobs: "list[Token] | None" = None


class Logprobs(Struct):
    content: list[Token] | None = None  # the form for chats; the rest is that for completions
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None
    text_offset: list[int] | None = None


class Piece(Struct):
    index: int = 0
    text: str | None = None
    delta: Delta | None = None
    message: Delta | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: Any = None  # vLLM
    matched_stop: Any = None  # SGLang
    token_ids: list[Int32] | None = None  # both
    prompt_token_ids: list[Int32] | None = None
    output_ids: list[Int32] | None = None  # LMDeploy


class Usage(Struct):
    prompt_tokens: Int32 | None = None
    completion_tokens: Int32 | None = None


class Timings(Struct):
    cache_n: Int32 = 0
    prompt_n: Int32 = 0
    predicted_n: Int32 = 0


class AllIds(Struct):
    input_ids: list[Int32] | None = None
    output_ids: list[list[Int32]] | None = None  # for each choice


class Chunk(Struct):
    choices: list[Piece] | None = None
    usage: Usage | None = None
    error: Any = None
    object: str | None = None
    code: Any = None  # of an error
    prompt_token_ids: list[Int32] | None = None  # vLLM
    sglext: AllIds | None = None  # SGLang
    timings: Timings | None = None  # llama.cpp, as is the next
    prompt_progress: Any = None


C = TypeVar("C", bound=Chunk)

_DECODER = msgspec.json.Decoder(Chunk)
_JOINED_LATER = ("text", "content", "reasoning", "reasoning_content", "arguments")


def parse_chunk(data: bytes) -> Chunk:
    """Raises RetryableError."""
    return parse_as(_DECODER, data)


def parse_as(decoder: msgspec.json.Decoder[C], data: bytes) -> C:
    try:
        try:
            chunk = decoder.decode(data)
        except ValueError:
            # Python servers write NaN and -Infinity, and a token may end in half a character.
            chunk = msgspec.convert(_mended(json.loads(data.decode(errors="replace"))), decoder.type)
    except (ValueError, RecursionError):
        raise RetryableError(f"its reply is not an OpenAI one: {data[:120]!r}") from None
    if chunk.error or chunk.object == "error":
        raise ErrorInReply(data, chunk.error.get("code") if isinstance(chunk.error, dict) else chunk.code)
    return chunk


def whole_characters(text: str) -> str:
    """A server that slices UTF-16 strings may send an emoji's halves apart. A half alone becomes U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _mended(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {whole_characters(name): _mended(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        return list(map(_mended, value))
    return whole_characters(value) if isinstance(value, str) and key not in _JOINED_LATER else value


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
