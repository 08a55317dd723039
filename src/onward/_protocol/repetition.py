"""Tells an answer that is stuck in a loop from one that only needed more room."""

from onward._protocol.results import Outcome

_PROBE_CHARS = 16
_LONGEST_PERIOD_CHARS = 2000
_SHORTEST_LOOP_CHARS = 64  # a ruled line or a run of zeros is shorter
_TRIED_PERIODS = 8  # the last words may also come several times within one round


def is_looping(outcome: Outcome) -> bool:
    """Whether an answer reached its token limit while saying the same thing for the third time running."""
    cut_off = (choice for choice in outcome.choices if choice.finish_reason == "length")
    return any(_ends_in_a_loop(choice.text or choice.reasoning or "") for choice in cut_off)


def _ends_in_a_loop(text: str) -> bool:
    probe, end = text[-_PROBE_CHARS:], len(text)
    for _ in range(_TRIED_PERIODS):
        found = text.rfind(probe, max(0, len(text) - _LONGEST_PERIOD_CHARS - _PROBE_CHARS), end - 1)
        if found < 0 or not probe:
            return False
        end = found + len(probe)
        period = len(text) - end
        span = max(3 * period, _SHORTEST_LOOP_CHARS)
        if span <= len(text) and text[period - span :] == text[-span:-period]:
            return True
    return False
