"""`onward replay` on the rows that scripts and evaluations leave, which have no input file."""

import json

import pytest

from onward._frontends.session import Session
from onward._protocol.options import Options
from onward._protocol.requests import Image, Request, Sampling


def answer(work, **asked):
    session = Session(Options(model="m", engine="sim", job=work.job), lambda notice: None)
    try:
        return session.answer([Request(row=0, **{"sampling": Sampling()} | asked)])[0]
    finally:
        session.close(finished=True)


@pytest.mark.parametrize(
    "asked",
    [
        {"prompt_ids": (4, 5), "continuation_ids": ((6,), (7, 8))},
        {"prompt": "one two three", "sampling": Sampling(max_tokens=2)},
        {"prompt": " "},  # which no input file could hold
    ],
)
def test_a_call_is_replayed_as_it_was_made(work, asked):
    outcome = answer(work, **asked)
    assert outcome.error is None
    assert json.loads(work.onward("replay", work.job, 0).stdout)["response"] == outcome.response


def test_a_call_is_not_replayed_without_its_images(work):
    answer(work, prompt="a", images=(Image("absent.png"),))
    done = work.onward("replay", work.job, 0)
    assert done.returncode == 1 and "call with images" in done.stderr
