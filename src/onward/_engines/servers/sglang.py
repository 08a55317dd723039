"""SGLang."""

import functools
from collections.abc import Mapping
from typing import ClassVar

from onward._engines.http.bodies import messages_of
from onward._engines.http.counters import MetricNames
from onward._engines.http.dialect import Body, Rating, Wire
from onward._engines.http.scores import rate
from onward._engines.servers.dialect import CHAT_ROUTE, COMPLETIONS_ROUTE, ServerDialect, field_of
from onward._engines.servers.flags import MemoryShare
from onward._engines.servers.recipe import (
    HOST,
    SERVED_NAME,
    STREAM_INTERVAL,
    TOOL_PARSER,
    Recipe,
    Site,
    served_name,
)
from onward._records.remedies import Remedy
from onward._records.requests import Request
from onward._records.results import Outcome

_ARGUMENTS = ("srt/server_args.py", "srt/arg_groups/fields/*.py")
_NO_GRAPHS = ["--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"]


class SglangRecipe(Recipe):
    title = "SGLang"
    metrics = MetricNames(
        work=("sglang:realtime_tokens_total", "sglang:generation_tokens_total"),
        running="sglang:num_running_reqs",
    )
    batch_flag = "--max-running-requests"
    rank_title = r"sglang::scheduler\S*"
    # It works its own share out from the GPU's size, mostly a little above this.
    memory_share = MemoryShare(flag="--mem-fraction-static", usual=0.83, step=0.1, lowest=0.4, highest=0.93)
    reserved: ClassVar[Mapping[str, str | None]] = {
        **dict.fromkeys(["--host", "--port", "--api-key", "--served-model-name", "--skip-tokenizer-init"]),
        "--allow-auto-truncate": None,  # an over-long prompt must be an error
        **dict.fromkeys(["--model-path", "--model"], "--model"),
        **dict.fromkeys(["--tp-size", "--tensor-parallel-size", "--tp"], "--tp"),
        "--revision": "a folder as --model",
        "--lora-paths": "--adapter",
        "--context-length": "--max-model-len",
        "--dtype": "--dtype",
    }
    tool_parsers: ClassVar[Mapping[str, str]] = {
        "hermes": "qwen",
        "qwen-xml": "qwen3_coder",
        "glm": "glm",
        "mistral": "mistral",
        "llama3": "llama3",
    }

    def command(self, site: Site) -> list[str]:
        argv = [
            *self.package.running("sglang.launch_server", key_flag="--api-key"),
            "--model-path",
            site.model,
        ]
        argv += ["--host", HOST, "--port", str(site.port), "--served-model-name", SERVED_NAME]
        argv += ["--tp-size", str(self.engine.tp), "--dtype", self.task.dtype, "--enable-metrics"]
        argv += self.unless_given("--context-length", self.engine.max_model_len)
        argv += self.unless_given("--log-level-http", "warning")  # or each poll and each row is a line
        argv += self.unless_given(TOOL_PARSER, self.tool_parser)
        argv += self.unless_given(STREAM_INTERVAL, self.stream_interval)
        adapters = [f"{name}={path}" for name, path in site.adapters.items()]
        return argv + (["--lora-paths", *adapters] if adapters else [])

    @functools.cached_property
    def has_stream_interval(self) -> bool:
        return self.package.knows(STREAM_INTERVAL, *_ARGUMENTS)

    def switch(self, remedy: Remedy) -> list[str]:
        if remedy is Remedy.EAGER:  # each spelling is a fatal error in the releases that have the other
            return _NO_GRAPHS if self.package.knows(_NO_GRAPHS[0], *_ARGUMENTS) else ["--disable-cuda-graph"]
        return ["--disable-custom-all-reduce"] * (
            remedy is Remedy.NO_CUSTOM_ALL_REDUCE and self.engine.tp > 1
        )


class SglangDialect(ServerDialect):
    extras = frozenset(
        {"continue_final_message", "reasoning_effort", "regex", "ebnf", "stop_regex", "no_stop_trim"}
        | {"mm_processor_kwargs", "priority", "cache_salt", "echo"}
    )

    def limitation(self, request: Request) -> str | None:
        if request.top_logprobs:
            return "SGLang does not name the tokens of top_logprobs by their ids"
        if request.images and not self.is_chat(request):
            return "SGLang takes images only in a chat"
        return None

    async def complete(self, request: Request, wire: Wire) -> Outcome:
        body = self.body(request) | _model(request) | {"top_k": request.sampling.top_k or -1}
        if request.token_ids and request.chat:
            body |= {"return_input_ids_in_sglext": True, "return_output_ids_in_sglext": True}
        elif request.token_ids:
            body |= {"return_token_ids": True}
        return await wire.generate(CHAT_ROUTE if request.chat else COMPLETIONS_ROUTE, body, request)

    async def render(self, request: Request, wire: Wire) -> tuple[list[int], str]:
        body = {"model": SERVED_NAME, "messages": messages_of(request), "tools": request.tools}
        tokens = field_of(await wire.ask("/tokenize", body | (request.extra or {}), is_work=False), "tokens")
        back = {"model": SERVED_NAME, "tokens": tokens, "skip_special_tokens": False}
        return tokens, field_of(await wire.ask("/detokenize", back, is_work=False), "text")

    async def rate(self, request: Request, tokens: list[int], first: int, wire: Wire) -> list[Rating]:
        body: Body = {"input_ids": tokens, "sampling_params": {"max_new_tokens": 0, "temperature": 0.0}}
        body |= {"return_logprob": True, "logprob_start_len": first - 1, "top_logprobs_num": 1}
        body |= {"lora_path": served_name(request.adapter)} if request.adapter else {}
        found = field_of(await wire.ask("/generate", body), "meta_info")
        # Both lists open with the token at `logprob_start_len`, which is not rated.
        places = zip(found["input_token_logprobs"][1:], found["input_top_logprobs"][1:], strict=False)
        return [rate(own[0], [rival[0] for rival in top or ()]) for own, top in places]


def _model(request: Request) -> Body:
    return {"model": SERVED_NAME} | ({"lora_path": served_name(request.adapter)} if request.adapter else {})
