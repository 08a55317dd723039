"""What an outcome holds beside its response, as output records and `Result` give it."""

from typing import Any

from onward._protocol.results import Choice, Outcome

DETAILS = ("reasoning", "tool_calls", "logprobs", "choices")


def details_of(outcome: Outcome) -> dict[str, Any]:
    """Only those that it has. Several answers' thinking is long, so it is in `choices` alone."""
    choices = outcome.choices
    if len(choices) == 1:
        (choice,) = choices
        if not (choice.reasoning or choice.tool_calls or choice.logprobs):
            return {}
        found = {
            "reasoning": choice.reasoning,
            "tool_calls": choice.tool_calls,
            "logprobs": rated_tokens(choice),
        }
        return {name: value for name, value in found.items() if value}
    each: dict[str, list[Any]] = {
        "tool_calls": [choice.tool_calls for choice in choices],
        "logprobs": [rated_tokens(choice) for choice in choices],
        "choices": list(map(_about, choices)),
    }
    return {name: values for name, values in each.items() if any(values)}


def rated_tokens(choice: Choice) -> list[dict[str, Any]] | None:
    """In OpenAI's form. A token that is known by id is spelt as vLLM spells it."""
    if not choice.logprobs:
        return None
    tokens = [f"token_id:{token}" for token in choice.token_ids or ()] or list(choice.tokens or ())
    by_id = [
        [(f"token_id:{token}", value) for token, value in top.items()] for top in choice.top_logprobs or ()
    ]
    tops = by_id or list(map(list, choice.top_tokens or ()))
    return [
        {
            "token": tokens[place] if place < len(tokens) else "",
            "logprob": logprob,
            "top_logprobs": [{"token": token, "logprob": value} for token, value in tops[place]]
            if place < len(tops)
            else [],
        }
        for place, logprob in enumerate(choice.logprobs)
    ]


def _about(choice: Choice) -> dict[str, Any]:
    return {
        "finish_reason": choice.finish_reason,
        "completion_tokens": choice.completion_tokens,
        "reasoning": choice.reasoning,
        "tool_calls": choice.tool_calls,
    }
