"""vLLM."""

import asyncio
import functools
import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

from msgspec.structs import replace

from onward._engines.http.bodies import messages_of, user_turn
from onward._engines.http.counters import MetricNames
from onward._engines.http.dialect import Body, Listing, Rated, Rating, Wire
from onward._engines.http.refusals import RetryableError
from onward._engines.model_files import adapter_folder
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
from onward._engines.servers.traits import adapter_rank
from onward._engines.servers.vllm_scores import Scorer
from onward._records.errors import OnwardError
from onward._records.remedies import Remedy
from onward._records.requests import Request
from onward._records.results import ErrorCode, Outcome, RowError

_RAW_IMAGES = "raw-images"  # a feature; rows that bring their own chat template need it too
_SERVER_FLAGS = "entrypoints/*/cli_args.py"
_ENGINE_FLAGS = "engine/arg_utils.py"
_COMPLETION_FIELDS = ("entrypoints/openai/protocol.py", "entrypoints/openai/completion/protocol.py")
_FRONT_ENDS = "--api-server-count"
_IMAGE_CACHE = "--mm-processor-cache-gb"
_IMAGE_CACHE_GIB = 1  # of RAM, in two processes; its default is 4, but rows that share an image run together
# Preparing an image fills fresh tensors of tens of megabytes. With small pages, that is mostly page faults.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_RANK_LIMITS = (16, 32, 64, 128, 256, 320, 512)  # the values that --max-lora-rank takes, from its default up
_ADAPTERS_PER_BATCH = 8  # each costs GPU memory; rows are grouped by adapter anyway
_SWITCHES = {Remedy.EAGER: "--enforce-eager", Remedy.NO_CUSTOM_ALL_REDUCE: "--disable-custom-all-reduce"}

# vLLM gives a server smaller batches than its offline class, for latency's sake. Flags would have to repeat
# its table of GPUs, and would skip its corrections for the model. So it is asked for the offline class's.
_PICKS_LIMITS_BY_USE = re.compile(r"def create_engine_config\(\s*self,\s*usage_context\b.*LLM_CLASS", re.S)
_OFFLINE_LIMITS = """
from vllm.engine.arg_utils import EngineArgs
from vllm.usage.usage_lib import UsageContext
create = EngineArgs.create_engine_config
def as_offline(self, usage_context=None, *more, **named):
    return create(self, UsageContext.LLM_CLASS, *more, **named)
EngineArgs.create_engine_config = as_offline
"""
# Its front end looks this variable up again for every token, which takes a tenth of its time.
_READ_ONCE = """
from vllm import envs
envs.VLLM_COMPUTE_NANS_IN_LOGITS = getattr(envs, "VLLM_COMPUTE_NANS_IN_LOGITS", False)
"""


class VllmRecipe(Recipe):
    title = "vLLM"
    metrics = MetricNames(
        work=("vllm:generation_tokens_total", "vllm:prompt_tokens_total"),
        generated="vllm:generation_tokens_total",
        running="vllm:num_requests_running",
    )
    batch_flag = "--max-num-seqs"
    key_variable = "VLLM_API_KEY"
    rank_title = r"VLLM::Worker\S*"
    memory_share = MemoryShare(flag="--gpu-memory-utilization", usual=0.9, step=0.1, lowest=0.3, highest=0.95)
    reserved: ClassVar[Mapping[str, str | None]] = {
        **dict.fromkeys(["--host", "--port", "--uds", "--api-key", "--served-model-name", "--lora-modules"]),
        "--disable-log-stats": None,  # it turns the progress counters off
        "--model": "--model",
        "--revision": "a folder as --model",
        "--tensor-parallel-size": "--tp",
        "-tp": "--tp",
        "--max-model-len": "--max-model-len",
        "--dtype": "--dtype",
    }
    tool_parsers: ClassVar[Mapping[str, str]] = {
        "hermes": "hermes",
        "qwen-xml": "qwen3_coder",
        "glm": "glm45",
        "mistral": "mistral",
        "llama3": "llama3_json",
    }

    def command(self, site: Site) -> list[str]:
        package = self.package
        prelude = (
            _OFFLINE_LIMITS + _READ_ONCE if _PICKS_LIMITS_BY_USE.search(package.source(_ENGINE_FLAGS)) else ""
        )
        if (package.folder / "entrypoints/cli/main.py").exists():
            argv = [*package.running("vllm.entrypoints.cli.main", prelude=prelude), "serve", site.model]
        else:
            argv = [
                *package.running("vllm.entrypoints.openai.api_server", prelude=prelude),
                "--model",
                site.model,
            ]
        argv += ["--host", HOST, "--port", str(site.port), "--served-model-name", SERVED_NAME]
        argv += ["--tensor-parallel-size", str(self.engine.tp), "--dtype", self.task.dtype]
        argv += self.unless_given("--max-model-len", self.engine.max_model_len)
        argv += self.unless_given("--uvicorn-log-level", "warning")  # or each poll and each row is a line
        argv += self.unless_given(STREAM_INTERVAL, self.stream_interval)
        if package.knows("--override-generation-config", _ENGINE_FLAGS):
            argv += self.unless_given("--generation-config", "vllm")  # its max_new_tokens would cap ours
        if self.traits.may_see and package.knows(_IMAGE_CACHE, _ENGINE_FLAGS):
            argv += self.unless_given(_IMAGE_CACHE, _IMAGE_CACHE_GIB)
        if self.adapters:
            argv += ["--enable-lora", *self.unless_given("--max-lora-rank", self._rank_limit())]
            # One slot is spare: on the CPU, vLLM 0.32 gives rows without an adapter the one in the last slot.
            argv += self.unless_given("--max-loras", min(len(self.adapters), _ADAPTERS_PER_BATCH) + 1)
            # It would start a front end for each copy of the model, and then refuse to load adapters later.
            if self.flags.has("--data-parallel-size", "-dp") and package.knows(_FRONT_ENDS, _SERVER_FLAGS):
                argv += self.unless_given(_FRONT_ENDS, 1)
        if parser := self.tool_parser:
            argv += ["--enable-auto-tool-choice", *self.unless_given(TOOL_PARSER, parser)]
        return argv + ["--trust-request-chat-template"] * self.trusts_templates()

    @property
    def is_cpu_build(self) -> bool:
        return self.package.version.endswith("cpu")

    @functools.cached_property
    def has_stream_interval(self) -> bool:
        return self.package.knows(STREAM_INTERVAL, _ENGINE_FLAGS)

    def variables(self) -> Mapping[str, str]:
        loading = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} if self.adapters else {}
        pages = _HUGE_PAGES if self.traits.may_see else {}
        return {"VLLM_HOST_IP": HOST, "VLLM_MAX_STOP_STRINGS": "1024", **loading, **pages}

    def switch(self, remedy: Remedy) -> list[str]:
        useless = remedy is Remedy.NO_CUSTOM_ALL_REDUCE and self.engine.tp == 1
        return [_SWITCHES[remedy]] if remedy in _SWITCHES and not useless else []

    def features_for(self, request: Request) -> set[str]:
        raw_images = request.images and request.messages is None and not request.chat
        own_template = "chat_template" in (request.extra or {})
        return super().features_for(request) | ({_RAW_IMAGES} if raw_images or own_template else set())

    def takes_adapter(self, name: str) -> bool:
        if name in self.adapters:
            return True
        rank = adapter_rank(name)
        return bool(self.adapters) and rank is not None and rank <= self._rank_limit()

    def trusts_templates(self) -> bool:
        flag = "--trust-request-chat-template"
        return _RAW_IMAGES in self.engine.features and self.package.knows(flag, _SERVER_FLAGS)

    def _rank_limit(self) -> int:
        if given := self.flags.number("--max-lora-rank"):
            return given
        highest = max(adapter_rank(name) or 0 for name in self.adapters)
        return next((limit for limit in _RANK_LIMITS if limit >= highest), _RANK_LIMITS[-1])


class VllmDialect(ServerDialect):
    extras = frozenset(
        {
            "add_generation_prompt",
            "continue_final_message",
            "chat_template",
            "documents",
            "add_special_tokens",
        }
        | {"structured_outputs", "bad_words", "allowed_token_ids", "include_stop_str_in_output", "priority"}
        | {"spaces_between_special_tokens", "truncate_prompt_tokens", "mm_processor_kwargs", "cache_salt"}
        | {"reasoning_effort", "echo", "suffix", "request_id", "vllm_xargs"}
    )

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._loading: dict[str, asyncio.Task[None]] = {}
        self._scorer = Scorer()

    def meet(self, listing: Listing) -> None:
        super().meet(listing)
        package, flags = self.recipe.package, self.recipe.flags
        self._scorer = Scorer(
            names_tokens=package.knows("logprob_token_ids", *_COMPLETION_FIELDS),
            lists_tokens=package.knows("return_tokens_as_token_ids", *_COMPLETION_FIELDS)
            and not flags.has("--max-logprobs"),
            block_tokens=listing.cache_block_tokens,
        )

    def samples_together(self, request: Request) -> bool:
        return request.sampling.temperature > 0  # it refuses to give a greedy answer twice

    async def complete(self, request: Request, wire: Wire) -> Outcome:
        await self._load(request.adapter, wire)
        if request.top_logprobs:
            await self._scorer.stop_naming_tokens()
        extra: Body = {
            "return_token_ids": request.token_ids,
            "return_tokens_as_token_ids": bool(request.top_logprobs),
        }
        if request.images and not request.chat:
            # Only chats take images, so this is one, under a template that gives back the prompt as it is.
            text = request.prompt or await self._detokenize(list(request.prompt_ids or ()), wire)
            extra |= _verbatim(text, add_special=request.prompt_ids is None and not self.has_own_bos(text))
            request = replace(request, chat=True, messages=[user_turn("", request.images)])
        body = self.body(request) | extra | {"top_k": request.sampling.top_k or -1}
        return await wire.generate(CHAT_ROUTE if request.chat else COMPLETIONS_ROUTE, body, request)

    async def render(self, request: Request, wire: Wire) -> tuple[list[int], str]:
        body = {"model": SERVED_NAME, "messages": messages_of(request), "tools": request.tools}
        data = await wire.ask("/tokenize", body | (request.extra or {}), is_work=False)
        tokens = field_of(data, "tokens")
        return tokens, await self._detokenize(tokens, wire)

    async def rate_all(self, request: Request, texts: Sequence[Rated], wire: Wire) -> list[list[Rating]]:
        await self._load(request.adapter, wire)
        return await self._scorer.rate(served_name(request.adapter), texts, wire)

    async def _detokenize(self, tokens: list[int], wire: Wire) -> str:
        data = await wire.ask("/detokenize", {"model": SERVED_NAME, "tokens": tokens}, is_work=False)
        return str(field_of(data, "prompt"))

    async def _load(self, adapter: str | None, wire: Wire) -> None:
        """On first use and not at launch, so that an adapter that vLLM refuses costs only its own rows."""
        if adapter is None:
            return
        loading = self._loading.get(adapter)
        if loading is None or (loading.done() and isinstance(loading.exception(), RetryableError)):
            loading = self._loading[adapter] = asyncio.create_task(_load(adapter, wire))
        await asyncio.shield(loading)


async def _load(adapter: str, wire: Wire) -> None:
    try:
        folder = await asyncio.to_thread(adapter_folder, adapter)
        await wire.ask("/v1/load_lora_adapter", {"lora_name": served_name(adapter), "lora_path": str(folder)})
    except OnwardError as error:
        raise RowError(ErrorCode.REJECTED, f"vLLM cannot load the adapter {adapter}. {error}") from None


def _verbatim(text: str, *, add_special: bool) -> Body:
    return {
        "chat_template": "{{ verbatim }}",
        "chat_template_kwargs": {"verbatim": text},
        "add_special_tokens": add_special,
    }
