"""An example as the token ids of its prompt and of its label."""

import json
import re
from typing import Any, Protocol

import PIL.Image

from onward._data.inputs.source_row import BadRow
from onward._frontends.llamafactory import pictures
from onward._frontends.llamafactory.examples import Example, Turn
from onward._frontends.llamafactory.flags import Flags
from onward._frontends.llamafactory.templates import TEXT, Form, Mark, Template

_EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
_THOUGHT = re.compile(r"<think>\n.*?\n</think>\n\n", re.DOTALL)
_TOOL_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_IMAGE_MARK = "<image>"


class Encoder(Protocol):
    tokenizer: Any
    stop_token_ids: list[int]

    def encode(self, example: Example) -> tuple[list[int], list[int]]:
        """The prompt and the label, whole. Raises BadRow."""

    def fit(self, picture: PIL.Image.Image) -> PIL.Image.Image: ...


class TemplateEncoder:
    """Adds the template's special tokens to the tokenizer if it lacks them, as the original does."""

    def __init__(self, template: Template, tokenizer: Any, flags: Flags) -> None:
        self.tokenizer = tokenizer
        self._template, self._flags = template, flags
        self._default_system = (
            template.default_system if flags.default_system is None else flags.default_system
        )
        if eos := template.eos or (tokenizer.eos_token_id is None and "<|endoftext|>"):
            tokenizer.add_special_tokens({"eos_token": eos})
        tokenizer.add_tokens(list(template.stop_words), special_tokens=True)
        self.stop_token_ids = [
            tokenizer.eos_token_id,
            *map(tokenizer.convert_tokens_to_ids, template.stop_words),
        ]

    def encode(self, example: Example) -> tuple[list[int], list[int]]:
        template, thinks = self._template, self._flags.enable_thinking
        turns = self._with_images(example)
        if template.reasons:
            turns = _without_thoughts(turns, keep_last=thinks)
        opening = list(template.prefix)
        if system := self._system(example):
            if not template.system_in_first_turn:
                opening += system
            elif turns[0].role == "user":
                turns[0] = Turn("user", f"{system[0]}{turns[0].content}")
        prompt = self._ids((*opening, *(piece for turn in turns[:-1] for piece in self._pieces(turn))))
        label = self._ids(self._pieces(turns[-1]))
        if not template.reasons or re.search("</?think>", turns[-1].content):
            return prompt, label
        thought = self._ids((_EMPTY_THOUGHT,))
        return (prompt, thought + label) if thinks else (prompt + thought, label)

    def fit(self, picture: PIL.Image.Image) -> PIL.Image.Image:
        return pictures.fit_for_qwen(picture, self._flags.image_min_pixels, self._flags.image_max_pixels)

    def _with_images(self, example: Example) -> list[Turn]:
        if (image := self._template.image) is None:
            if example.images:
                raise BadRow(f"it has images, but the template {self._flags.template} takes none")
            return list(example.turns)
        if (marks := sum(turn.content.count(_IMAGE_MARK) for turn in example.turns)) != len(example.images):
            raise BadRow(f"it has {marks} of {_IMAGE_MARK} in its text, but {len(example.images)} images")
        return [Turn(turn.role, turn.content.replace(_IMAGE_MARK, image)) for turn in example.turns]

    def _system(self, example: Example) -> Form:
        text = example.system or self._default_system
        if example.tools:
            try:
                tools = json.loads(example.tools)
                text += self._template.tool_format.tools(tools) if tools else ""
            except (ValueError, LookupError, TypeError, AttributeError):
                raise BadRow("its tools are not a JSON list of functions") from None
        return _filled(self._template.system, text) if text or example.tools else ()

    def _pieces(self, turn: Turn) -> Form:
        template = self._template
        if turn.role == "function":
            return _filled(template.function or template.assistant, self._calls(turn.content))
        forms = {"assistant": template.assistant, "observation": template.observation}
        return _filled(forms.get(turn.role) or template.user, turn.content)

    def _calls(self, content: str) -> str:
        """JSON, in tags or after a thought, rewritten in the template's own form."""
        remark = ""
        if tagged := _TOOL_CALL.search(content):
            remark, content = content.replace(tagged[0], ""), tagged[1]
        elif thought := _THOUGHT.search(content):
            remark, content = thought[0], content.replace(thought[0], "")
        try:
            calls = json.loads(content)
            pairs = [
                (call["name"], call["arguments"]) for call in (calls if type(calls) is list else [calls])
            ]
        except (ValueError, LookupError, TypeError):
            raise BadRow("a function call is not JSON with a name and arguments") from None
        return remark + self._template.tool_format.calls(pairs)

    def _ids(self, pieces: Form) -> list[int]:
        ids: list[int] = []
        for piece in pieces:
            if not isinstance(piece, Mark):
                ids += self.tokenizer.encode(piece, add_special_tokens=False, verbose=False) if piece else []
            elif (token := getattr(self.tokenizer, piece.value)) is not None:
                ids.append(token)
        return ids


def kept_lengths(prompt: int, label: int, cutoff: int) -> tuple[int, int]:
    """The two share the cutoff, and a side that needs less than half of it is left whole."""
    if 2 * label >= cutoff:
        share = cutoff - prompt if 2 * prompt < cutoff else int(cutoff * (label / (prompt + label)))
        label = min(label, share)
    return min(prompt, cutoff - label), label


def _filled(form: Form, text: str) -> Form:
    return tuple(piece if isinstance(piece, Mark) else piece.replace(TEXT, text) for piece in form)


def _without_thoughts(turns: list[Turn], *, keep_last: bool) -> list[Turn]:
    answers = range(1, len(turns) - keep_last, 2)
    return [
        Turn(turn.role, _THOUGHT.sub("", turn.content).lstrip("\n")) if place in answers else turn
        for place, turn in enumerate(turns)
    ]
