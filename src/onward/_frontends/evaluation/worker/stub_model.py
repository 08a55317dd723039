"""OpenCompass's own model class, with a tape in place of its weights.

The class still applies templates, tokenises, truncates, decodes and cuts at stop words.
"""

import math
from array import array
from typing import Any

import numpy as np
import torch

from .errors import UnusableError
from .rows import Generation, Json, NextToken, Perplexity
from .sampling import sampling_of
from .tape import Player, Recorder

_PLACEHOLDER = "onwardplaceholder"  # every answer of the first pass


class _Tokenised(BaseException):
    """Leaves the class's code at the point where it would run the model."""

    def __init__(self, tokens: "array[int]") -> None:
        self.tokens = tokens


class StubModel:
    """Making one changes `model` for good, so do it in a fork."""

    device = "cpu"

    def __init__(self, model: Any, generation_defaults: Json, tape: Recorder | Player) -> None:
        self._model, self._tokenizer, self._tape = model, model.tokenizer, tape
        self._defaults = generation_defaults
        self._own_get_ppl = model.get_ppl
        self._placeholder = self._tokenizer.encode(_PLACEHOLDER, add_special_tokens=False)
        model.model, model.get_ppl = self, self._get_ppl
        if isinstance(tape, Recorder):
            self._own_generate_from_template = model.generate_from_template
            model.generate_from_template = self._refuse_dialogues

    def __call__(self, input_ids: torch.Tensor, **_: Any) -> None:
        raise _Tokenised(array("i", input_ids[0].tolist()))

    def generate(
        self, input_ids: torch.Tensor, stopping_criteria: Any = (), **arguments: Any
    ) -> torch.Tensor:
        prompt = input_ids[0].tolist()
        sampling = self._with_stops(sampling_of(self._defaults, arguments), stopping_criteria)
        if answer := self._tape.answer(Generation(array("i", prompt), sampling)):
            endings = [self._tokens_of(choice) for choice in answer[0]["choices"]]
            endings = [_cut_at_early_stop(prompt, ending, stopping_criteria) for ending in endings]
        else:
            endings = [self._placeholder if isinstance(self._tape, Recorder) else []] * sampling.get("n", 1)
        longest, pad = max(map(len, endings)), self._tokenizer.pad_token_id
        return torch.tensor([prompt + ending + [pad] * (longest - len(ending)) for ending in endings])

    def choice_probabilities(
        self, texts: list[str], places: list[int], choices: list[int]
    ) -> list[list[float]]:
        """In place of the CLP inferencer's own, which needs all logits."""
        tokens, place = self._tokenise(texts[0]), places[0]
        answer = self._tape.answer(NextToken(tokens if place < 0 else tokens[: place + 1], choices))
        logprobs = [score["logprob"] for score in answer[0]["scores"]] if answer else [0.0] * len(choices)
        return [torch.tensor(logprobs).softmax(0).tolist()]

    def _get_ppl(self, inputs: list[Any], mask_length: list[int] | None = None) -> Any:
        losses = []
        for text, masked in zip(inputs, mask_length or [0] * len(inputs), strict=True):
            call = Perplexity(self._tokenise(text), self._tokenizer.pad_token_id, masked)
            answer = self._tape.answer(call)
            losses.append(call.loss(*answer) if answer else math.nan)
        return np.array(losses)

    def _tokenise(self, text: Any) -> "array[int]":
        try:
            self._own_get_ppl([text])
        except _Tokenised as caught:
            return caught.tokens
        except NotImplementedError:
            pass
        raise UnusableError(
            f"{type(self._model).__name__} cannot score texts. "
            "Use --hf-type base, or the benchmark's _gen config."
        )

    def _refuse_dialogues(self, templates: Any, *arguments: Any, **keywords: Any) -> Any:
        if _PLACEHOLDER in str(templates):
            raise UnusableError("Its prompts hold the model's earlier answers. Run it with OpenCompass.")
        return self._own_generate_from_template(templates, *arguments, **keywords)

    def _with_stops(self, sampling: Json, criteria: Any) -> Json:
        """An engine's text has no special tokens, so those are stopped at by id."""
        added = self._tokenizer.added_tokens_encoder if criteria else {}
        words = {word for each in criteria for word in getattr(each, "stop_words", None) or [each.sequence]}
        tokens = {added[word] for word in words if word in added}.union(sampling.get("stop_token_ids", ()))
        return sampling | {"stop": sorted(words - {"", *added}), "stop_token_ids": sorted(tokens)}

    def _tokens_of(self, choice: Json) -> list[int]:
        """Not every server gives token ids."""
        tokens = choice.get("token_ids")
        return list(tokens or self._tokenizer.encode(choice["text"], add_special_tokens=False))


def _cut_at_early_stop(prompt: list[int], ending: list[int], criteria: Any) -> list[int]:
    """OpenCompass also stops at a word that begins in the prompt, which no engine does."""
    for each in criteria:
        reach = getattr(each, "max_sequence_id_len", None) or each.sequence_id_len
        for length in range(1, min(reach, len(ending) + 1)):
            each.done_tracker = [False]
            if each(torch.tensor([prompt[-reach:] + ending[:length]]), None):
                ending = ending[:length]
                break
    return ending
