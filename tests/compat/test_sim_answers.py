"""The simulator honours the fields of a request that the drop-ins rely on."""

from onward._engines.sim import answers
from onward._protocol.requests import Request, Sampling


def answer(*, top_logprobs=0, **sampling):
    asks = {"token_ids": True, "logprobs": True, "prompt_logprobs": True, "top_logprobs": top_logprobs}
    request = Request(row=0, sampling=Sampling(**sampling), prompt_ids=(7, 8, 9), **asks)
    return answers.answer(request, padded_to=0, max_model_len=None)


def test_a_prompt_of_tokens_is_echoed_with_a_value_for_each_token():
    outcome = answer(top_logprobs=2)
    (choice,) = outcome.choices
    assert (choice.text, choice.token_ids[1:], outcome.prompt_ids) == (
        "Sim: t7 t8 t9",
        (7, 8, 9, 0),
        (7, 8, 9),
    )
    assert [next(iter(top)) for top in choice.top_logprobs] == list(choice.token_ids)
    assert len(choice.logprobs) == 5 and outcome.prompt_logprobs == (None, -0.5, -0.5)


def test_the_first_stop_after_min_tokens_ends_the_answer():
    cases = [
        ({"stop_token_ids": (8,), "stop": ("t9",)}, "Sim: t7", 8),
        ({"stop_token_ids": (9,), "stop": ("t8",)}, "Sim: t7 ", "t8"),
        ({"stop_token_ids": (7,), "stop": ("t8",), "min_tokens": 5}, "Sim: t7 t8 t9 w4", None),
    ]
    for sampling, text, reason in cases:
        (choice,) = answer(**sampling).choices
        assert (choice.text, choice.stop_reason, choice.finish_reason) == (text, reason, "stop")
