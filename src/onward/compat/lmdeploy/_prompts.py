"""LMDeploy's forms of a prompt, as requests."""

import os
from collections.abc import Mapping
from typing import Any

from onward._frontends.scripts.images import is_picture
from onward._frontends.scripts.requests import conversation_of
from onward._protocol.requests import Message, Request, Sampling
from onward.compat.lmdeploy.model import ChatTemplateConfig
from onward.compat.lmdeploy.vl.constants import IMAGE_TOKEN

_IMAGE = {"type": "image"}


def is_single(prompts: Any) -> bool:
    is_conversation = isinstance(prompts, list) and bool(prompts) and isinstance(prompts[0], Mapping)
    return isinstance(prompts, str) or is_conversation or (isinstance(prompts, tuple) and len(prompts) == 2)


def turns_of(prompt: Any) -> list[Any]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if isinstance(prompt, list) and all(isinstance(turn, Mapping) for turn in prompt):
        return prompt
    if isinstance(prompt, tuple) and len(prompt) == 2:
        text, images = reversed(prompt) if _starts_with_images(prompt) else prompt
        if isinstance(text, str):
            # Images go first, as in LMDeploy 0.7 and as most models were trained. 0.18 puts them last.
            several = images if isinstance(images, list | tuple) else [images]
            parts = [{"type": "image", "image": image} for image in several]
            return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
    raise ValueError(f"A prompt is text, a list of messages or (text, images), not {prompt!r:.200}.")


def request_of(prompt: Any, template: ChatTemplateConfig, has_own_template: bool, raw: bool) -> Request:
    """With default sampling. Raises RowError for a damaged image."""
    turns, images = conversation_of(turns_of(prompt))
    turns = [_with_images_placed(turn) for turn in turns]
    if raw or template.capability == "completion" or template.model_name == "base":
        text = "".join(_text(turn) for turn in turns)
        return Request(row=0, sampling=Sampling(), prompt=text, images=images)
    if template.meta_instruction and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": template.meta_instruction})
    if is_spelt_out(template) or not has_own_template:
        return Request(row=0, sampling=Sampling(), prompt=_rendered(turns, template), images=images)
    if isinstance(prompt, str) and len(turns) == 1:  # leaves it to a server whether it has a template
        return Request(row=0, sampling=Sampling(), prompt=prompt, chat=True)
    return Request(row=0, sampling=Sampling(), messages=turns, images=images)


def is_spelt_out(template: ChatTemplateConfig) -> bool:
    return template.user is not None or template.assistant is not None


def _starts_with_images(pair: tuple[Any, ...]) -> bool:
    first, second = pair
    if not isinstance(first, str):
        return is_picture(first) or isinstance(first, list | tuple | os.PathLike)
    return isinstance(second, str) and _is_reference(first) and not _is_reference(second)


def _is_reference(text: str) -> bool:
    is_url = text.startswith(("http://", "https://", "file://", "data:image"))
    return is_url or os.path.isfile(text)  # noqa: PTH113 - pathlib's raises on long text


def _with_images_placed(turn: Message) -> Message:
    """No other engine knows IMAGE_TOKEN, so each one becomes the image's own part."""
    parts = turn["content"]
    if not isinstance(parts, list) or IMAGE_TOKEN not in _text(turn):
        return turn
    first, *rest = _text(turn).split(IMAGE_TOKEN)
    if len(rest) != parts.count(_IMAGE):
        raise ValueError(f"A prompt has {len(rest)} of {IMAGE_TOKEN}, but {parts.count(_IMAGE)} images.")
    placed = [{"type": "text", "text": first}]
    for text in rest:
        placed += [_IMAGE, {"type": "text", "text": text}]
    return turn | {"content": [part for part in placed if part.get("text") != ""]}


def _text(turn: Message) -> str:
    content = turn["content"] or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _rendered(turns: list[Message], template: ChatTemplateConfig) -> str:
    marks = {name: value or "" for name, value in vars(template).items()}
    ends = {
        "system": marks["eosys"],
        "user": marks["eoh"],
        "assistant": marks["eoa"] + marks["separator"],
        "tool": marks["eotool"],
    }
    if strange := [turn["role"] for turn in turns if turn["role"] not in ends]:
        raise ValueError(f"The chat template has no role {strange[0]!r}.")
    text = "".join(marks[turn["role"]] + _text(turn) + ends[turn["role"]] for turn in turns)
    is_begun = turns[-1]["role"] == "assistant"
    return text.removesuffix(ends["assistant"]) if is_begun else f"{text}{marks['assistant']}"
