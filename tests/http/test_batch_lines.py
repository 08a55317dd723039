"""The fields of a Batch line that reach the engine as Onward's own, and come back in OpenAI's types."""

import pytest
from msgspec import Raw
from openai.types import Completion
from openai.types.chat import ChatCompletion

from onward._data.outputs.batch_lines import batch_line
from onward._protocol.requests import Sampling
from onward._protocol.results import Choice, FinishedRow, Outcome
from tests.inputs.test_prepare import fault, prepare, request

TURNS = [{"role": "user", "content": "Hi"}]


def line(**body):
    return {"custom_id": "a", "body": body}


def test_sampling_fields_are_not_left_to_the_server():
    fields = {"min_p": 0.1, "frequency_penalty": 0.5, "min_tokens": 2, "skip_special_tokens": False}
    made = request(line(messages=TURNS, **fields))
    assert (made.sampling, made.extra) == (Sampling(**fields), None)


@pytest.mark.parametrize("prompt", [[5, 6], [[5, 6]]])
def test_a_prompt_may_be_token_ids(prompt):
    assert request(line(prompt=prompt)).prompt_ids == (5, 6)
    assert prepare(line(prompt=prompt)).fingerprint != prepare(line(prompt=[5, 7])).fingerprint


@pytest.mark.parametrize("prompt", [[], [[]], [-1], ["a", "b"], [[5], [6]], [True], 5])
def test_other_prompts_are_bad_rows(prompt):
    assert "one `prompt`" in fault(line(prompt=prompt))


def test_logprobs_are_asked_for_in_either_form():
    bodies = [{"logprobs": False}, {"logprobs": 0}, {"logprobs": 3}, {"logprobs": True, "top_logprobs": 2}]
    made = [request(line(prompt="a", **body)) for body in bodies]
    assert [(each.logprobs, each.top_logprobs) for each in made] == [
        (False, 0),
        (True, 0),
        (True, 3),
        (True, 2),
    ]
    assert "logprobs" in fault(line(prompt="a", logprobs="many"))


def test_logprobs_come_back_in_openais_types():
    choice = Choice(
        "ab", "length", logprobs=(-1.0, None), token_ids=(5, 6), top_logprobs=({5: -1.0}, {7: -0.5})
    )
    row = FinishedRow(0, 0, Raw(b"{}"), Outcome(choices=(choice,)), 1)
    chat = ChatCompletion.model_validate(batch_line(row, line(messages=TURNS), "m")["response"]["body"])
    last = chat.choices[0].logprobs.content[-1]
    assert (last.token, last.logprob, last.top_logprobs[0].token) == ("token_id:6", -9999.0, "token_id:7")
    text = Completion.model_validate(batch_line(row, line(prompt="a"), "m")["response"]["body"])
    assert text.choices[0].logprobs.top_logprobs == [{"token_id:5": -1.0}, {"token_id:7": -0.5}]
