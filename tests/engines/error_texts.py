"""A release's own words for a prompt that does not fit, from its source, with the numbers filled in."""

import ast
import re

CONTEXT, PROMPT, MAX_TOKENS = 300, 280, 100

# The files that check a request for generation.
_FILES = {
    "vllm": (
        "entrypoints/openai/serving_engine.py",
        "entrypoints/openai/engine/serving.py",
        "entrypoints/serve/utils/api_utils.py",
        "renderers/params.py",
        "engine/llm_engine.py",
        "v1/engine/*processor.py",
    ),
    "sglang": ("srt/managers/tokenizer_manager.py", "srt/managers/utils.py", "srt/managers/scheduler.py"),
    "lmdeploy": ("serve/core/async_engine.py",),
}
_NAMES_THE_LIMIT = re.compile(
    r"\{[^}]*(max_(model|prompt|req|req_input)_len|(context|session)_len|max_total_tokens)\b"
)
_NO_REFUSAL_OF_OURS = re.compile(
    r"truncat(e_|ing|ed)|embedding|operation|max_total_num|max_tokenize", re.IGNORECASE
)
_CUT_SHORT = CONTEXT - MAX_TOKENS + 1  # vLLM 0.16 to 0.29 stop counting here
_VALUES = {  # by the expression's text; the first match counts
    "get_context_length_sentence": f"This model's maximum context length is {CONTEXT} tokens on this server.",
    "max_output_tokens_param": "max_tokens",
    "max_total_tokens_param": "max_model_len",
    "qualifier": "at least ",
    "prompt_type|suggestion": "",
    r"\+|^total": PROMPT + MAX_TOKENS,
    "max_(model|prompt|req|req_input)_len|(context|session)_len|max_total_tokens": CONTEXT,
    "max_(new_|output_)?tokens": MAX_TOKENS,
    "max_input_tokens": CONTEXT - MAX_TOKENS,
    r"len\(text\)|max_input_chars": 9999,
    r"len\(tokens\)|token_count": _CUT_SHORT,
    "token_num|input_len|prompt_len|_ids": PROMPT,
}


def too_long(engine, package):
    """Each text, with whether it means that fewer `max_tokens` would do."""
    texts = {}
    for file in (file for pattern in _FILES[engine] for file in package.folder.glob(pattern)):
        for node in ast.walk(ast.parse(file.read_text())):
            source = ast.unparse(node) if isinstance(node, ast.JoinedStr) else ""
            if _NAMES_THE_LIMIT.search(source) and not _NO_REFUSAL_OF_OURS.search(source):
                texts["".join(map(_filled, node.values))] = bool(
                    re.search(r"max_(new_|output_)?tokens\}", source)
                )
    return texts


def no_chat_template(package):
    source = package.source("entrypoints/chat_utils.py", "renderers/hf.py")
    strings = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
    return [text for text in strings if isinstance(text, str) and "does not define one" in text]


def _filled(part):
    if isinstance(part, ast.Constant):
        return part.value
    return str(next(value for name, value in _VALUES.items() if re.search(name, ast.unparse(part.value))))
