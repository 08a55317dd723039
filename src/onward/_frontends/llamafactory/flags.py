"""The flags, read as Python Fire reads them: by position or by name, with `-` or `_`, and `--noflag`."""

import ast
import difflib
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, get_args, get_origin

from onward._protocol.errors import UsageError
from onward._protocol.options import ENGINE_FLAGS, JOB_FLAGS, given

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_FLAG = re.compile(r"--?([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)
_KIND_NAMES = {int: "a whole number", float: "a number", bool: "True or False", dict: "a JSON object"}
_POSITIVE = ("cutoff_len", "max_samples", "max_new_tokens", "pipeline_parallel_size", "batch_size")


def _flag(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass(frozen=True)
class Flags:
    """In the original's order, which is that of its positional arguments."""

    model_name_or_path: str = _flag(MISSING, "A hub name or a folder.")
    adapter_name_or_path: str | None = _flag(None, "A LoRA adapter.")
    dataset: str = _flag("alpaca_en_demo", "Names in dataset_info.json, with commas between.")
    dataset_dir: str = _flag("data", "The folder with dataset_info.json.")
    template: str = _flag("default", "The one that the model was trained with.")
    cutoff_len: int = _flag(2048, "Tokens of a prompt and its label together.")
    max_samples: int | None = _flag(None, "Only the first rows of each data set.")
    vllm_config: dict[str, Any] = field(default_factory=dict, metadata={"help": "Keywords of vllm.LLM."})
    save_name: str = _flag("generated_predictions.jsonl", "The output.")
    matrix_save_name: str | None = _flag(None, "A file for BLEU, ROUGE and speed.")
    temperature: float = _flag(0.95, "0 is greedy.")
    top_p: float = _flag(0.7, "")
    top_k: int = _flag(50, "")
    max_new_tokens: int = _flag(1024, "")
    repetition_penalty: float = _flag(1.0, "")
    skip_special_tokens: bool = _flag(True, "")
    default_system: str | None = _flag(None, "In place of the template's own, which releases have changed.")
    enable_thinking: bool = _flag(True, "For templates that reason.")
    seed: int | None = _flag(None, "")
    pipeline_parallel_size: int = _flag(1, "")
    image_max_pixels: int = _flag(768 * 768, "")
    image_min_pixels: int = _flag(32 * 32, "")
    video_fps: float = _flag(2.0, "Unused, since videos are not supported.")
    video_maxlen: int = _flag(128, "Likewise.")
    batch_size: int = _flag(1024, "Rows that are prepared at a time.")
    options: dict[str, Any] = field(default_factory=dict)  # Onward's own, as keywords of `Options`


_FIELDS = {each.name: each for each in fields(Flags) if each.name != "options"}
_OWN_FLAGS = {
    each.name: each
    for each in (*JOB_FLAGS, *ENGINE_FLAGS)
    if each in ENGINE_FLAGS or each.name in ("job", "fresh")
}
_OWN_DEFAULTS = {"job": "SAVE_NAME.job", "tp": "all visible GPUs", "replicas": "1"}
_TYPES: dict[str, Any] = {name: each.type for name, each in _FIELDS.items()}
_TYPES |= {
    name: each.kind if each.kind in (bool, list) else each.kind | None for name, each in _OWN_FLAGS.items()
}


def usage() -> str:
    lines = ["Usage: onward vllm-infer --model_name_or_path M [FLAG...]", ""]
    lines += ["  Run LLaMA-Factory's vllm_infer.py, with its flags. Run it again to resume.", "", "Flags:"]
    for name, each in _FIELDS.items():
        default = "" if each.default in (None, MISSING) else f"[default: {each.default}]"
        about = f"{each.metadata['help']} {default}".strip()
        lines.append(f"  --{name:<24}{about}".rstrip())
    lines += ["", "As in `onward run`:"]
    for name, own in _OWN_FLAGS.items():
        about = (
            f"{own.help.partition('[')[0]}[default: {_OWN_DEFAULTS[name]}]"
            if name in _OWN_DEFAULTS
            else own.help
        )
        lines.append(f"  --{name:<24}{about}")
    return "\n".join(lines)


def parse_flags(words: Sequence[str]) -> Flags:
    values: dict[str, Any] = {}
    positional = []
    for name, text in _split(list(words)):
        if name is None:
            positional.append(text)
        elif _TYPES[name] is list:
            values.setdefault(name, []).append(text)
        else:
            values[name] = _value(name, text)
    for text, name in zip(positional, [name for name in _FIELDS if name not in values], strict=False):
        values[name] = _value(name, text)
    if not values.get("model_name_or_path"):
        raise UsageError("vllm-infer needs --model_name_or_path.")
    for name in (*_POSITIVE, "image_max_pixels"):
        if values.get(name) is not None and values[name] < 1:
            raise UsageError(f"--{name} must be 1 or more, not {values[name]}.")
    options = given({name: values.pop(name, None) for name in _OWN_FLAGS})
    return Flags(**values, options=options)


def names_in(text: str | None) -> list[str]:
    return [name for word in (text or "").split(",") if (name := word.strip(" []'\""))]


def _split(words: list[str]) -> Iterator[tuple[str | None, str]]:
    while words:
        if not (match := _FLAG.fullmatch(word := words.pop(0))):
            yield None, word
            continue
        name = match[1].replace("-", "_")
        if name not in _TYPES and name.removeprefix("no").lstrip("_") in _TYPES and match[2] is None:
            yield name.removeprefix("no").lstrip("_"), "False"
        elif name not in _TYPES:
            close = difflib.get_close_matches(name, _TYPES, 1)
            hint = f"Did you mean --{close[0]}?" if close else "See onward vllm-infer --help."
            raise UsageError(f"vllm-infer has no flag --{match[1]}. {hint}")
        elif match[2] is not None:
            yield name, match[2]
        elif words and (name == "engine_arg" or not _FLAG.fullmatch(words[0])):
            yield name, words.pop(0)
        elif _TYPES[name] is bool:
            yield name, "True"
        else:
            raise UsageError(f"--{name} needs a value.")


def _value(name: str, text: str) -> Any:
    kinds = (dict,) if get_origin(_TYPES[name]) is dict else get_args(_TYPES[name]) or (_TYPES[name],)
    if text == "None" and type(None) in kinds:
        return None
    if (kind := kinds[0]) not in _KIND_NAMES:
        return text
    value = _literal(text)
    is_number = type(value) in (int, float) and math.isfinite(value)
    if (kind is float and is_number) or (kind is int and is_number and value == int(value)):
        return kind(value)
    if (kind is bool and value in (0, 1)) or (kind is dict and isinstance(value, dict)):
        return kind(value)
    raise UsageError(f"--{name} must be {_KIND_NAMES[kind]}, not {text!r}.")


def _literal(text: str) -> Any:
    """As in Fire, a bare word is text. Unlike in Fire, `false` is not: as text it would count as true."""

    class Words(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.Constant:
            return ast.Constant(_WORDS.get(node.id.lower(), node.id))

    try:
        return json.loads(text)
    except ValueError:
        try:
            return ast.literal_eval(Words().visit(ast.parse(text.strip(), mode="eval")))
        except (ValueError, SyntaxError, TypeError):
            return text
