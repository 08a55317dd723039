"""A row's samples, asked for in several requests."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import TypeVar

from msgspec.structs import replace

from onward._protocol.requests import Request
from onward._protocol.results import Outcome

T = TypeVar("T")


def some_samples(request: Request, first: int, count: int) -> Request:
    """Each gets the seed that vLLM would give it within the whole request."""
    sampling = request.sampling
    seed = None if sampling.seed is None else sampling.seed + first
    partial = request.partial[first : first + count]
    return replace(
        request,
        sampling=replace(sampling, n=count, seed=seed),
        partial=partial,
        first_choice=request.first_choice + first,
    )


def joined(parts: list[Outcome]) -> Outcome:
    if failed := next((part for part in parts if part.error), None):
        return failed
    choices = tuple(
        replace(choice, completion_tokens=part.completion_tokens) if len(part.choices) == 1 else choice
        for part in parts
        for choice in part.choices
    )
    return replace(parts[0], choices=choices, completion_tokens=sum(part.completion_tokens for part in parts))


async def together(calls: Iterable[Awaitable[T]]) -> list[T]:
    """If one raises, the others are cancelled, so that the engine stops working on them."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
