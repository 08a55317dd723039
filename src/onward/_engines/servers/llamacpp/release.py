"""What a build of llama.cpp can do. It has no request models, so its --help stands for them."""

import functools
import re
from dataclasses import dataclass

from onward._engines.servers.installs import output_of
from onward._engines.servers.release import CHAT_ROUTE, Release

COMPLETION_ROUTE = "/completion"  # its own; OpenAI's takes no token ids in older builds

_FIELDS = frozenset(
    {"model", "prompt", "messages", "max_tokens", "temperature", "top_p", "top_k", "min_p", "seed"}
    | {"logprobs", "top_logprobs", "n_probs", "response_format", "json_schema", "grammar", "logit_bias"}
    | {"tools", "tool_choice", "parallel_tool_calls", "add_generation_prompt", "lora", "cache_prompt"}
    | {"repeat_penalty", "repeat_last_n", "samplers", "ignore_eos"}
    | {"return_progress", "return_tokens", "timings_per_token"}
)
# Samplers that a body names as their flags do, with the stage of its chain that each needs.
SAMPLER_FIELDS = {
    **dict.fromkeys(["dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n"], "dry"),
    **dict.fromkeys(["xtc_probability", "xtc_threshold"], "xtc"),
    "typical_p": "typ_p",
}


@dataclass(frozen=True, kw_only=True)
class LlamacppRelease(Release):
    lists_adapters: bool  # in one --lora, where older builds take the flag again for each
    fits_context: bool  # to the memory; older builds have 4,096 tokens for all their slots together


@functools.cache
def read_release(program: str) -> LlamacppRelease:
    said = output_of([program, "--help"])
    flags = frozenset(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", said))
    fields = _FIELDS.union(SAMPLER_FIELDS, ["chat_template_kwargs"] * ("--chat-template-kwargs" in flags))
    return LlamacppRelease(
        flags=flags,
        routes=dict.fromkeys([CHAT_ROUTE, COMPLETION_ROUTE], fields),
        lists_adapters=bool(re.search(r"--lora FNAME[^(]*\(use comma", said)),
        fits_context="--fit" in flags,
    )
