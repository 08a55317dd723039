"""Output that follows a JSON schema, a regex or a list of choices, through llguidance."""

import json
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from onward._engines.embedded.steering import Constraint
from onward._protocol.results import ErrorCode, RowError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Given a free hand with white space, small models write it until they run out of tokens.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """Where one sequence stands in its grammar."""

    def __init__(self, matcher: "LLMatcher", subject: str) -> None:
        self._matcher, self._subject = matcher, subject

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._subject)

    def restrict(self, logits: Tensor) -> None:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), dtype=np.uint8)[: len(logits)]
        logits.masked_fill_(torch.from_numpy(allowed == 0).to(logits.device), -torch.inf)

    def accept(self, token: int) -> bool:
        """Return whether the document is complete."""
        self._matcher.consume_token(token)
        self.check()
        return self._matcher.is_stopped()

    def check(self) -> None:
        if self._matcher.is_error():
            raise _unusable(self._subject, self._matcher.get_error())


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer, self._vocabulary, self._end_tokens = tokenizer, vocabulary, end_tokens

    def compile(self, schema: dict[str, Any] | None, constraint: Constraint | None) -> Grammar | None:
        regex, choices = (constraint.regex, constraint.choice) if constraint else (None, None)
        if not (rules := sum(rule is not None for rule in (schema, regex, choices))):
            return None
        subject = "pattern" if schema is None else "JSON schema"
        if rules > 1:
            raise _unusable(subject, "give only one of a schema, a regex and a list of choices")
        if find_spec("llguidance") is None:
            raise _unusable(subject, "a package is missing. Run: pip install llguidance")
        from llguidance import LLMatcher

        try:
            if schema is not None:
                source = LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=_LAYOUT)
            elif choices:
                source = LLMatcher.grammar_from_lark(f"start: {' | '.join(map(_literal, choices))}")
            else:
                source = LLMatcher.grammar_from_regex(regex or "")
        except ValueError as error:
            raise _unusable(subject, str(error)) from error
        grammar = Grammar(LLMatcher(self._token_trie, source, log_level=0), subject)
        grammar.check()
        return grammar

    @cached_property
    def _token_trie(self) -> "LLTokenizer":
        """Takes about a second, so only jobs with a schema pay for it."""
        from llguidance.hf import from_tokenizer

        size = max(self._vocabulary, len(self._tokenizer))
        return from_tokenizer(self._tokenizer, n_vocab=size, eos_token=sorted(self._end_tokens) or None)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _unusable(subject: str, cause: str) -> RowError:
    return RowError(ErrorCode.REJECTED, f"cannot follow the {subject}: {cause.strip().splitlines()[0]}")
