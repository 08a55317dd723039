"""Learns from a server's 400s which fields of a body it takes under another name, or not at all."""

import re
from collections.abc import Collection

from onward._engines.http.dialect import Body
from onward._engines.http.refusals import Complaint
from onward._engines.interface import Notices
from onward._protocol.requests import THINKING_OFF, Request

_OTHER_NAMES = {"max_tokens": "max_completion_tokens", "seed": "random_seed"}  # OpenAI's, and Mistral's
_UNLESS_CHOSEN = ("top_p", "temperature", "seed", "random_seed")
_IDLE_VALUES = {"top_p": 1, "temperature": 1}  # what an API does without them
# The client makes up for these: it asks for each sample apart, counts the tokens, and reads a whole reply.
_DISPENSABLE = ("n", "stream_options", "stream")
_LOSSES = {
    "temperature": " The answers are therefore sampled, and not greedy.",
    "seed": " Its samples cannot be repeated.",
    "stream_options": " Token counts may be missing.",
}
_NOT_TAKEN = re.compile(
    r"unsupported|not supported|does not support|unknown (name|param|field)|unrecogni[sz]ed|not permitted"
    r"|extra_forbidden|cannot both|not allowed|deprecated|unexpected|must be (at most )?1\b",
    re.IGNORECASE,
)
_OUT_OF_RANGE = re.compile(r"too large|at most|less than|greater than|exceed|maximum", re.IGNORECASE)
_THEN_A_VALUE = (
    r"\s*:\s*(?i:[^\w\s]|\d|true|false)"  # and not a sentence, as in Gemini's `"seed": Cannot find`
)


class BodyFixes:
    """It never leaves out what the user has set. A row that needs such a field is rejected."""

    def __init__(self, chosen: Collection[str], notices: Notices) -> None:
        """`chosen` are the sampling fields that the user set for the whole job."""
        self._chosen, self._notices = chosen, notices
        self._refused: set[str] = set()

    def applied(self, body: Body, request: Request) -> Body:
        if not self._refused:
            return body
        fixed: Body = {}
        for name, value in body.items():
            instead = self._in_place_of(name, value, request) if name in self._refused else {name: value}
            if name not in instead and request.row >= 0:
                self._tell(name, value, instead)
            fixed |= instead
        if "stream" not in fixed:
            fixed.pop("stream_options", None)
        return fixed

    def learn(self, complaint: Complaint, sent: Body, request: Request) -> bool:
        """Return whether the next try would differ."""
        if not complaint.search(_NOT_TAKEN):
            return False
        for name in (*_OTHER_NAMES, *_UNLESS_CHOSEN, *_DISPENSABLE, "chat_template_kwargs"):
            if name not in sent or not complaint.search(_naming(name)):
                continue
            if name == "max_tokens" and complaint.search(_OUT_OF_RANGE):
                continue
            if name not in self._in_place_of(name, sent[name], request):
                self._refused.add(name)
                return True
        return False

    def _in_place_of(self, name: str, value: object, request: Request) -> Body:
        asked_as = "seed" if name == "random_seed" else name
        is_chosen = request.row >= 0 and (asked_as in self._chosen or asked_as in request.chosen)
        if name in _DISPENSABLE or _IDLE_VALUES.get(name) == value:
            return {}
        if name in _UNLESS_CHOSEN and not is_chosen:
            return {}
        if name == "chat_template_kwargs" and value == THINKING_OFF:
            return {"reasoning_effort": "none"}
        return {_OTHER_NAMES.get(name, name): value}

    def _tell(self, name: str, value: object, instead: Body) -> None:
        loss = "" if value == _IDLE_VALUES.get(name) else _LOSSES.get(name, "")
        fix = f"sends {next(iter(instead))} in its place." if instead else f"leaves it out.{loss}"
        self._notices.say(f"The server does not take {name}, so Onward {fix}")


def _naming(field: str) -> re.Pattern[str]:
    """Not as a key of the body, which some servers quote whole. `n` is so short that it needs quotes."""
    if field == "n":
        return re.compile(rf"""["'`]n\\*["'`](?!{_THEN_A_VALUE})""")
    return re.compile(rf"""(?<![\w-]){field}\b(?!\\*["']{_THEN_A_VALUE})""")
