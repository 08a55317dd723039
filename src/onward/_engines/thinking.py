"""Takes a model's thinking out of its answer, where the engine has not."""

from msgspec.structs import replace

from onward._protocol.results import Choice

OPEN, CLOSE = "<think>", "</think>"


def opens_thinking(prompt: str) -> bool:
    """Some chat templates write the opening tag for the model."""
    return prompt.rstrip().endswith(OPEN)


def with_thinking_apart(choice: Choice, *, opened: bool) -> Choice:
    """`opened` says that the prompt left the model thinking. Engines keep different line breaks."""
    thinking, text = choice.reasoning, choice.text
    if not thinking:
        if not (opened or text.lstrip().startswith(OPEN)):
            return choice
        thinking, closed, text = text.partition(CLOSE)
        if not closed and choice.finish_reason != "length" and not choice.text.lstrip().startswith(OPEN):
            return choice  # it never began: a grammar or a habit made it answer at once
    return replace(
        choice, text=text.lstrip("\n"), reasoning=thinking.lstrip().removeprefix(OPEN).strip() or None
    )
