"""How each family of templates writes tools and the calls to them. The words are those it was trained on."""

import datetime
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

Tool = dict[str, Any]
Call = tuple[str, Any]  # a name, and its arguments

_json = partial(json.dumps, ensure_ascii=False)


@dataclass(frozen=True)
class ToolFormat:
    tools: Callable[[list[Tool]], str]
    calls: Callable[[list[Call]], str]


def _wrapped(tool: Tool) -> Tool:
    return tool if tool.get("type") == "function" else {"type": "function", "function": tool}


def _default_tools(tools: list[Tool]) -> str:
    functions = [_wrapped(tool)["function"] for tool in tools]
    return (
        f"You have access to the following tools:\n{''.join(map(_default_tool, functions))}"
        "Use the following format if using a tool:\n```\n"
        f"Action: tool name (one of [{', '.join(function['name'] for function in functions)}])\n"
        "Action Input: the input to the tool, in a JSON format representing the kwargs "
        '(e.g. ```{"input": "hello world", "num_beams": 5}```)\n```\n'
    )


def _default_tool(function: Tool) -> str:
    lines = [f"> Tool Name: {function['name']}", f"Tool Description: {function.get('description', '')}"]
    lines.append("Tool Args:")
    for name, about in function["parameters"]["properties"].items():
        need = ", required" * (name in function["parameters"].get("required", ()))
        line = f"  - {name} ({about.get('type', '')}{need}): {about.get('description', '')}"
        line += f", should be one of [{', '.join(map(str, about['enum']))}]" if about.get("enum") else ""
        line += f", where each item should be {about['items'].get('type', '')}" if about.get("items") else ""
        lines.append(line)
    return "\n".join(lines) + "\n\n"


def _qwen_tools(tools: list[Tool]) -> str:
    listed = "\n".join(_json(_wrapped(tool)) for tool in tools)
    return (
        "\n\n# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
        f"You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n{listed}\n"
        "</tools>\n\nFor each function call, return a json object with function name and arguments within "
        "<tool_call></tool_call> XML tags:\n<tool_call>\n"
        '{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>'
    )


def _llama3_tools(tools: list[Tool]) -> str:
    return (
        f"Cutting Knowledge Date: December 2023\nToday Date: {datetime.date.today():%d %b %Y}\n\n"
        "You have access to the following functions. To call a function, please respond with JSON for a "
        'function call. Respond in the format {"name": function name, "parameters": dictionary of argument '
        "name and its value}. Do not use variables.\n\n"
    ) + "".join(_json(_wrapped(tool), indent=4) + "\n\n" for tool in tools)


def _objects(calls: list[Call], key: str = "arguments") -> list[dict[str, Any]]:
    return [{"name": name, key: arguments} for name, arguments in calls]


def _llama3_calls(calls: list[Call]) -> str:
    objects = _objects(calls, "parameters")
    return _json(objects[0] if len(objects) == 1 else objects)


DEFAULT = ToolFormat(
    _default_tools,
    lambda calls: "\n".join(f"Action: {name}\nAction Input: {_json(values)}" for name, values in calls),
)
QWEN = ToolFormat(
    _qwen_tools,
    lambda calls: "\n".join(f"<tool_call>\n{_json(call)}\n</tool_call>" for call in _objects(calls)),
)
LLAMA3 = ToolFormat(_llama3_tools, _llama3_calls)
MISTRAL = ToolFormat(
    lambda tools: f"[AVAILABLE_TOOLS] {_json([_wrapped(tool) for tool in tools])}[/AVAILABLE_TOOLS]",
    lambda calls: _json(_objects(calls)),
)
