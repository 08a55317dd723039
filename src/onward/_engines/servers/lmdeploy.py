"""LMDeploy."""

import functools
import re
from collections.abc import Mapping
from typing import ClassVar

from msgspec.structs import replace

from onward._engines.http.bodies import data_url, without
from onward._engines.http.counters import MetricNames
from onward._engines.http.dialect import Body, Listing, Rating, Wire
from onward._engines.http.scores import rate
from onward._engines.servers.dialect import CHAT_ROUTE, ServerDialect, field_of
from onward._engines.servers.flags import MemoryShare
from onward._engines.servers.recipe import HOST, SERVED_NAME, TOOL_PARSER, Recipe, Site
from onward._records.errors import OnwardError
from onward._records.remedies import Remedy
from onward._records.requests import Request
from onward._records.results import Choice, Outcome

_SCORING, _BIASES = "scoring", "biases"  # features
_PROTOCOL = "serve/openai/protocol.py"
_CLI = ("cli/utils.py", "cli/serve.py")


class LmdeployRecipe(Recipe):
    title = "LMDeploy"
    metrics = MetricNames(
        work=("lmdeploy:generation_tokens_total", "lmdeploy:prompt_tokens_total"),
        generated="lmdeploy:generation_tokens_total",
        running="lmdeploy:num_requests_running",
    )
    batch_flag = "--max-batch-size"
    dtypes = ("auto", "bfloat16", "float16")
    # Of the memory that the weights leave free, and all for the cache, so the steps are longer than vLLM's.
    memory_share = MemoryShare(flag="--cache-max-entry-count", usual=0.8, step=0.2, lowest=0.1, highest=0.9)
    reserved: ClassVar[Mapping[str, str | None]] = {
        **dict.fromkeys(
            ["--server-name", "--server-port", "--api-keys", "--model-name", "--disable-metrics"]
        ),
        "--max-concurrent-requests": "--concurrency",
        "--revision": "a folder as --model",
        "--adapters": "--adapter",
        "--tp": "--tp",
        "--session-len": "--max-model-len",
        "--dtype": "--dtype",
    }
    tool_parsers: ClassVar[Mapping[str, str]] = {
        "hermes": "qwen",
        "qwen-xml": "qwen3coder",
        "glm": "glm47",
        "llama3": "llama3",
    }

    def command(self, site: Site) -> list[str]:
        argv = [*self.package.running("lmdeploy", key_flag="--api-keys"), "serve", "api_server", site.model]
        argv += ["--server-name", HOST, "--server-port", str(site.port), "--model-name", SERVED_NAME]
        argv += ["--tp", str(self.engine.tp), "--dtype", self.task.dtype]
        argv += self.unless_given("--session-len", self.engine.max_model_len)
        argv += self.unless_given("--backend", "pytorch" if self.on_pytorch else None)
        argv += self.unless_given(TOOL_PARSER, self.tool_parser)
        # Without the second, its PyTorch engine starts Ray for more than one rank.
        newer = {
            "--logprobs-mode": "raw_logprobs",
            "--distributed-executor-backend": "mp" if self.engine.tp > 1 else None,
        }
        for flag, value in newer.items():
            argv += self.unless_given(flag, value) if self.package.knows(flag, *_CLI) else []
        adapters = [f"{name}={path}" for name, path in site.adapters.items()]
        return argv + (["--adapters", *adapters] if adapters else [])

    def variables(self) -> Mapping[str, str]:
        return {"UVICORN_LOG_LEVEL": "warning"}  # or each poll is a line

    def switch(self, remedy: Remedy) -> list[str]:
        return ["--eager-mode"] if remedy is Remedy.EAGER and self.on_pytorch else []

    def features_for(self, request: Request) -> set[str]:
        scored = request.is_scored or request.prompt_logprobs
        needs = {_SCORING: scored, _BIASES: _has_biases(request)}
        return super().features_for(request) | {feature for feature, needed in needs.items() if needed}

    def check(self) -> None:
        super().check()
        if self.task.adapter and not self.on_pytorch:
            raise OnwardError("TurboMind takes no adapters. Leave out --backend, or merge the adapter.")

    def takes_adapter(self, name: str) -> bool:
        return self.on_pytorch and name in self.adapters

    @functools.cached_property
    def chats_in_ids(self) -> bool:
        """Older releases, such as 0.7, take a raw prompt as text in place of the messages."""
        model = re.search(
            r"^class ChatCompletionRequest\b.*?^class ", self.package.source(_PROTOCOL), re.M | re.S
        )
        return model is None or " input_ids:" in model[0]

    @functools.cached_property
    def scores(self) -> bool:
        return self.package.knows("logprob_start_len", _PROTOCOL)

    @property
    def on_pytorch(self) -> bool:
        """TurboMind is faster, but has no adapters and no scores, and ignores `logit_bias` in silence."""
        needed = bool(self.adapters) or not {_SCORING, _BIASES}.isdisjoint(self.engine.features)
        return self.flags.value("--backend") == "pytorch" if self.flags.has("--backend") else needed


class LmdeployDialect(ServerDialect):
    """Everything is sent as a chat, since no other route has seeds, adapters, schemas and token ids."""

    recipe: LmdeployRecipe
    lacks = ("presence_penalty", "frequency_penalty")
    extras = frozenset({"reasoning_effort", "spaces_between_special_tokens", "mm_processor_kwargs"})

    def meet(self, listing: Listing) -> None:
        super().meet(listing)
        _ = self.recipe.chats_in_ids, self.recipe.scores  # these read its environment

    def limitation(self, request: Request) -> str | None:
        recipe, special = self.recipe, self.recipe.traits.special_tokens
        scored = request.is_scored or request.prompt_logprobs
        needs_ids = request.prompt_ids is not None or (request.images and not self.is_chat(request))
        if (needs_ids and not recipe.chats_in_ids) or (scored and not recipe.scores):
            return f"LMDeploy {recipe.package.version} is too old for token ids and scores; upgrade it"
        if special and not set(request.sampling.stop_token_ids) <= set(special.values()):
            return "LMDeploy takes only special tokens as stop_token_ids; give others as stop strings"
        if request.top_logprobs:
            return "LMDeploy does not name the tokens of top_logprobs by their ids"
        if _has_biases(request) and not recipe.on_pytorch:
            return "LMDeploy honours logit_bias only with --engine-arg=--backend=pytorch"
        if not scored:
            return None
        if request.adapter or self.is_chat(request):
            return "LMDeploy can score only plain text, and without an adapter"
        return None if recipe.on_pytorch else "LMDeploy scores only with --engine-arg=--backend=pytorch"

    async def complete(self, request: Request, wire: Wire) -> Outcome:
        if not request.chat and self.recipe.chats_in_ids:
            request = await self.tokenized(request, wire)
        body = self._body(request)
        # It drops a stop string of several tokens, and for any other stops at each token that contains it.
        matched_here = replace(request.sampling, stop_token_ids=())
        reading = replace(request, sampling=matched_here, token_ids=True)
        outcome = await wire.generate(CHAT_ROUTE, body, reading, stop_here=bool(matched_here.stop))
        if not outcome.prompt_tokens:  # the count comes last, and we hung up before it
            counting = without(body, "min_new_tokens", "response_format") | {"max_tokens": 1}
            counted = await wire.ask(CHAT_ROUTE, without(counting, "tool_choice"))
            outcome = replace(outcome, prompt_tokens=field_of(counted, "usage", "prompt_tokens"))
        choices = tuple(self._tidied(choice, request) for choice in outcome.choices)
        return replace(outcome, choices=choices, prompt_ids=outcome.prompt_ids if request.token_ids else None)

    def has_own_bos(self, text: str | None) -> bool:
        return False  # its tokenizer drops a second BOS itself, and `add_bos: false` drops the first too

    async def tokenize(self, text: str, wire: Wire, *, add_special: bool) -> list[int]:
        data = await wire.ask("/v1/encode", {"input": text, "add_bos": add_special}, is_work=False)
        return list(field_of(data, "input_ids"))

    async def rate(self, request: Request, tokens: list[int], first: int, wire: Wire) -> list[Rating]:
        body = {"input_ids": tokens, "max_tokens": 0, "logprob_start_len": first - 1}
        data = await wire.ask("/generate", body | {"return_logprob": True, "top_logprobs_num": 1})
        found = field_of(data, "meta_info")
        places = zip(found["input_token_logprobs"] or (), found["input_top_logprobs"] or (), strict=False)
        return [rate(own[0], [rival[0] for rival in top]) for own, top in places]

    def _body(self, request: Request) -> Body:
        sampling, special = request.sampling, self.recipe.traits.special_tokens
        body = without(self.body(request), "prompt", "stop", "stop_token_ids", "min_tokens", "logprobs")
        if not request.chat:
            body |= {"messages": request.prompt or [], "input_ids": request.prompt_ids}
            body |= {"image_data": list(map(data_url, request.images))} if request.images else {}
        if sampling.temperature == 0:  # the server always samples, and TurboMind would divide by it
            body |= {"temperature": 1.0, "top_k": 1, "top_p": 1.0, "min_p": 0.0}
        return body | {
            "stop": [text for text, token in special.items() if token in sampling.stop_token_ids] or None,
            "min_new_tokens": sampling.min_tokens or None,
            "logprobs": request.logprobs,
            "return_token_ids": True,
            # Or it neither counts nor names the last token. That token's text is then ours to remove.
            "include_stop_str_in_output": self.recipe.chats_in_ids and not request.tools,
        }

    def _tidied(self, choice: Choice, request: Request) -> Choice:
        if choice.finish_reason == "stop" and choice.stop_reason is None and choice.token_ids:
            last, special = choice.token_ids[-1], self.recipe.traits.special_tokens
            closing = next((text for text, token in special.items() if token == last), self.recipe.traits.eos)
            reason = last if last in request.sampling.stop_token_ids else None
            choice = replace(choice, text=choice.text.removesuffix(closing or ""), stop_reason=reason)
        return choice if request.token_ids else replace(choice, token_ids=None)


def _has_biases(request: Request) -> bool:
    return bool((request.extra or {}).get("logit_bias"))
