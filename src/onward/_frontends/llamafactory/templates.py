"""LLaMA-Factory's commonest templates. They differ from the models' own, and are what a fine-tune saw."""

from dataclasses import dataclass, replace
from enum import Enum

from onward._frontends.llamafactory import tool_formats

TEXT = "{text}"  # where a turn's content goes


class Mark(Enum):
    """The tokenizer's own token, or nothing if it has none."""

    BOS = "bos_token_id"
    EOS = "eos_token_id"


Form = tuple[str | Mark, ...]  # each piece is tokenised on its own


@dataclass(frozen=True, kw_only=True)
class Template:
    user: Form
    assistant: Form = (TEXT, Mark.EOS)
    system: Form = (TEXT,)
    observation: Form | None = None  # None is as the user's
    function: Form | None = None  # None is as the assistant's
    prefix: Form = ()
    default_system: str = ""
    system_in_first_turn: bool = False
    eos: str | None = None  # replaces the tokenizer's
    stop_words: tuple[str, ...] = ()
    tool_format: tool_formats.ToolFormat = tool_formats.DEFAULT
    reasons: bool = False
    image: str | None = None  # what `<image>` becomes


def _chatml(role: str, text: str = TEXT) -> Form:
    return (f"<|im_start|>{role}\n{text}<|im_end|>\n<|im_start|>assistant\n",)


def _header(role: str) -> str:
    return f"<|start_header_id|>{role}<|end_header_id|>\n\n"


_CHATML = Template(
    user=_chatml("user"),
    assistant=(f"{TEXT}<|im_end|>\n",),
    system=(f"<|im_start|>system\n{TEXT}<|im_end|>\n",),
)
_QWEN = replace(
    _CHATML,
    observation=_chatml("user", f"<tool_response>\n{TEXT}\n</tool_response>"),
    eos="<|im_end|>",
    tool_format=tool_formats.QWEN,
)

TEMPLATES = {
    "default": Template(
        user=(f"Human: {TEXT}", Mark.EOS, "\nAssistant:"),
        assistant=(TEXT, Mark.EOS, "\n"),
        system=(f"System: {TEXT}", Mark.EOS, "\n"),
    ),
    "empty": Template(user=(TEXT,), assistant=(TEXT,)),
    "alpaca": Template(
        user=(f"### Instruction:\n{TEXT}\n\n### Response:\n",),
        assistant=(TEXT, Mark.EOS, "\n\n"),
        default_system="Below is an instruction that describes a task. "
        "Write a response that appropriately completes the request.\n\n",
    ),
    "chatml": replace(_CHATML, observation=_chatml("tool"), eos="<|im_end|>", stop_words=("<|im_start|>",)),
    "qwen": replace(
        _QWEN, default_system="You are Qwen, created by Alibaba Cloud. You are a helpful assistant."
    ),
    "qwen3": replace(_QWEN, reasons=True),
    "qwen3_nothink": _QWEN,
    "qwen2_vl": replace(
        _QWEN,
        default_system="You are a helpful assistant.",
        image="<|vision_start|><|image_pad|><|vision_end|>",
    ),
    "intern2": replace(
        _CHATML,
        prefix=(Mark.BOS,),
        default_system="You are an AI assistant whose name is InternLM (书生·浦语).\n"
        "- InternLM (书生·浦语) is a conversational language model that is developed by Shanghai AI "
        "Laboratory (上海人工智能实验室). It is designed to be helpful, honest, and harmless.\n"
        "- InternLM (书生·浦语) can understand and communicate fluently in the language chosen by the user "
        "such as English and 中文.",
        stop_words=("<|im_end|>",),
    ),
    "llama2": Template(
        user=(Mark.BOS, f"[INST] {TEXT} [/INST]"),
        system=(f"<<SYS>>\n{TEXT}\n<</SYS>>\n\n",),
        system_in_first_turn=True,
    ),
    "llama3": Template(
        user=(f"{_header('user')}{TEXT}<|eot_id|>{_header('assistant')}",),
        assistant=(f"{TEXT}<|eot_id|>",),
        system=(f"{_header('system')}{TEXT}<|eot_id|>",),
        observation=(f"{_header('ipython')}{TEXT}<|eot_id|>{_header('assistant')}",),
        prefix=(Mark.BOS,),
        eos="<|eot_id|>",
        stop_words=("<|eom_id|>",),
        tool_format=tool_formats.LLAMA3,
    ),
    "mistral": Template(
        user=(f"[INST] {TEXT}[/INST]",),
        assistant=(f" {TEXT}", Mark.EOS),
        system=(f"{TEXT}\n\n",),
        observation=(f'[TOOL_RESULTS] {{"content": {TEXT}}}[/TOOL_RESULTS]',),
        function=(f"[TOOL_CALLS] {TEXT}", Mark.EOS),
        prefix=(Mark.BOS,),
        system_in_first_turn=True,
        tool_format=tool_formats.MISTRAL,
    ),
    "gemma": Template(
        user=(f"<start_of_turn>user\n{TEXT}<end_of_turn>\n<start_of_turn>model\n",),
        assistant=(f"{TEXT}<end_of_turn>\n",),
        system=(f"{TEXT}\n\n",),
        observation=(f"<start_of_turn>tool\n{TEXT}<end_of_turn>\n<start_of_turn>model\n",),
        prefix=(Mark.BOS,),
        system_in_first_turn=True,
        eos="<end_of_turn>",
    ),
    "deepseek3": Template(user=(f"<｜User｜>{TEXT}<｜Assistant｜>",), prefix=(Mark.BOS,)),  # noqa: RUF001
}
