"""Conversations in OpenAI's, sharegpt's and alpaca's forms, all brought to that of `Request.messages`."""

import json
from typing import Any

from onward._data.inputs.image_references import reference_of
from onward._data.inputs.source_row import BadRow, parse_json
from onward._protocol.requests import Message

IMAGE_MARKER = "<image>"

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "function_call",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
}
# The rest of a turn, such as a training weight, is not for the model.
_PASSED_ON = ("name", "tool_calls", "tool_call_id", "reasoning_content")


def read_turns(turns: Any, field: str) -> list[Message]:
    """An image part keeps the reference that came with it under `source`, until `place_images`."""
    if not isinstance(turns, list) or not turns:
        raise BadRow(f'`{field}` should be a list of turns such as {{"role": "user", "content": "..."}}')
    messages: list[Message] = []
    unanswered: list[Any] = []
    for index, turn in enumerate(turns):
        message = _read_turn(turn, index, f"`{field}[{index}]`")
        if message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
        elif "tool_calls" in message:
            unanswered = [call["id"] for call in message["tool_calls"] if "id" in call]
        messages.append(message)
    return messages


def without_label(messages: list[Message]) -> list[Message]:
    """Training data ends with the answer, which the model is not to see."""
    if messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    if all(message["role"] == "system" for message in messages):
        raise BadRow("the conversation has no turn to answer")
    return messages


def read_history(history: Any) -> list[Message]:
    if not isinstance(history, list) or not all(_is_pair_of_texts(pair) for pair in history):
        raise BadRow("`history` should be a list of [question, answer] pairs")
    return [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _is_pair_of_texts(pair: Any) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and all(isinstance(text, str) for text in pair)


def read_tools(tools: Any) -> list[dict[str, Any]] | None:
    """Sharegpt lists bare functions, which OpenAI's form wraps."""
    if not tools:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("`tools` should be a list of objects")
    return [{"type": "function", "function": tool} if "name" in tool else tool for tool in tools]


def _read_turn(turn: Any, index: int, what: str) -> Message:
    if not isinstance(turn, dict):
        raise BadRow(f"{what} should be an object with `role` and `content`")
    written = turn.get("role") or turn.get("from")
    role = _ROLES.get(str(written).strip().lower())
    if role is None:
        found = "no role" if written is None else f"the role {str(written)[:40]!r}"
        raise BadRow(f"{what} has {found}; use system, user, assistant or tool")
    content = turn["content"] if turn.get("content") is not None else turn.get("value")
    if role == "function_call":
        return {"role": "assistant", "content": None, "tool_calls": _read_calls(content, index, what)}
    message = {"role": role, "content": content} | {key: turn[key] for key in _PASSED_ON if turn.get(key)}
    calls = message.get("tool_calls", [])
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise BadRow(f"the `tool_calls` of {what} should be a list of objects")
    if isinstance(content, list) and content:
        message["content"] = [_read_part(part, what) for part in content]
    elif not isinstance(content, str) and not (content is None and calls):
        raise BadRow(f"the content of {what} should be text or a list of parts")
    return message


def _read_part(part: Any, what: str) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in ("text", "input_text") and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if kind in ("image", "image_url", "input_image"):
        given = next((part[key] for key in ("image_url", "image", "url", "path") if part.get(key)), None)
        if given is None and kind == "image":
            return {"type": "image"}
        return {"type": "image", "source": reference_of(given, f"an image part of {what}")}
    raise BadRow(f"{what} has a part that is neither text nor an image (its type is {str(kind)[:40]!r})")


def _read_calls(content: Any, index: int, what: str) -> list[dict[str, Any]]:
    try:
        parsed = parse_json(content)[0] if isinstance(content, str) else content
    except BadRow as error:
        raise BadRow(f"the function call in {what} is {error}") from None
    calls = parsed if isinstance(parsed, list) else [parsed]
    if not all(isinstance(call, dict) and isinstance(call.get("name"), str) for call in calls):
        raise BadRow(f'the function call in {what} should be {{"name": ..., "arguments": ...}}')
    return [
        {
            "id": f"call{index:03}{number:02}",  # Mistral's templates insist on nine letters and digits
            "type": "function",
            "function": {"name": call["name"], "arguments": _as_text(call.get("arguments", {}))},
        }
        for number, call in enumerate(calls)
    ]


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)


def place_images(messages: list[Message], listed: list[str]) -> list[str]:
    """Give each `listed` image a part in `messages`, and return all the references in the parts' order."""
    if listed:
        for message in messages:
            if message["role"] == "user":
                message["content"] = _split_at_markers(message["content"])
    places = sum("source" not in part for part in _image_parts(messages))
    if listed and not places:
        first = next((message for message in messages if message["role"] == "user"), messages[-1])
        first["content"] = [*({"type": "image"} for _ in listed), *_as_parts(first["content"])]
    elif places != len(listed):
        raise BadRow(f"the text has places for {places} image(s), but the row gives {len(listed)}")
    waiting = iter(listed)
    return [part.pop("source", None) or next(waiting) for part in _image_parts(messages)]


def _image_parts(messages: list[Message]) -> list[dict[str, Any]]:
    contents = (message["content"] for message in messages if isinstance(message["content"], list))
    return [part for content in contents for part in content if part["type"] == "image"]


def _as_parts(content: Any) -> list[dict[str, Any]]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def _split_at_markers(content: Any) -> Any:
    if isinstance(content, str) and IMAGE_MARKER not in content:
        return content
    parts = []
    for part in _as_parts(content):
        if part["type"] != "text":
            parts.append(part)
            continue
        first, *rest = part["text"].split(IMAGE_MARKER)
        parts += _as_parts(first)
        for text in rest:
            parts += [{"type": "image"}, *_as_parts(text)]
    return parts
