"""One call to tokenise a prompt with all its continuations gives what a call for each would."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from onward._engines.servers.endings import tokenize_endings
from tests.embedded.models import GPT2, SMOLLM, located

PIECES = [
    "The",
    " answer",
    " is",
    "ing",
    ":",
    " ",
    "  ",
    "\n",
    "\n\n",
    "12",
    "3",
    "'s",
    "é",
    "漢字",
    "🙂",
    "=",
]
TEXTS = st.lists(st.sampled_from([*PIECES, "=" * 300, "7" * 301, "<|endoftext|>"]), max_size=8).map("".join)
STEM = "Question: Which of these is a colour, and not a shape?\n" * 8 + "Answer:"


@pytest.fixture(scope="module", params=[GPT2, SMOLLM])
def tokenizer(request):
    return AutoTokenizer.from_pretrained(located(request.param))


def tokenized(tokenizer, stem, endings, around=lambda tokens: tokens):
    """Return the number of calls, once the tokens have been checked."""
    calls = []

    def plain(text):
        return around(tokenizer.encode(text, add_special_tokens=False))

    async def encode(text):
        calls.append(text)
        return plain(text)

    found = asyncio.run(
        tokenize_endings(stem, endings, encode, (tokenizer.eos_token, tokenizer.eos_token_id))
    )
    assert found == (plain(stem), [plain(stem + ending) for ending in endings])
    return len(calls)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.sampled_from(["", STEM]), TEXTS, st.lists(TEXTS, min_size=1, max_size=4))
def test_the_tokens_are_those_of_each_whole_text(tokenizer, start, end, endings):
    tokenized(tokenizer, start + end, endings)


def test_an_ordinary_question_takes_one_call_with_or_without_a_bos(tokenizer):
    endings = [" red", " a square", "d"]
    assert tokenized(tokenizer, STEM, endings) == 1
    assert tokenized(tokenizer, STEM, endings, lambda tokens: [1234, *tokens]) == 1


def test_a_tokenizer_that_closes_each_text_is_asked_about_each(tokenizer):
    assert tokenized(tokenizer, STEM, [" a", " b"], lambda tokens: [*tokens, tokenizer.eos_token_id]) == 4
