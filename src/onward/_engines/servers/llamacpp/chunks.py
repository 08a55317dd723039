"""The pieces of a reply on llama.cpp's own route, as OpenAI's."""

import msgspec

from onward._engines.http.chunks import Chunk, Int32, Logprobs, Piece, Token, Usage, parse_as


class _OwnChunk(Chunk):
    content: str = ""
    tokens: list[Int32] | None = None
    completion_probabilities: list[Token] | None = None
    stop: bool = False
    stop_type: str | None = None
    tokens_evaluated: Int32 | None = None
    tokens_predicted: Int32 | None = None


_DECODER = msgspec.json.Decoder(_OwnChunk)


def parse_own_chunk(data: bytes) -> Chunk:
    own = parse_as(_DECODER, data)
    if own.prompt_progress:
        return Chunk(prompt_progress=own.prompt_progress)
    piece = Piece(
        text=own.content,
        token_ids=own.tokens,
        logprobs=Logprobs(own.completion_probabilities),
        finish_reason=("length" if own.stop_type == "limit" else "stop") if own.stop else None,
    )
    return Chunk(choices=[piece], usage=Usage(own.tokens_evaluated, own.tokens_predicted))
