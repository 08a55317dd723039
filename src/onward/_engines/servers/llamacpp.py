"""llama.cpp."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from msgspec.structs import replace

from onward._engines.http.bodies import messages_of, without
from onward._engines.http.counters import MetricNames
from onward._engines.http.dialect import Body, Wire
from onward._engines.servers import gguf
from onward._engines.servers.dialect import CHAT_ROUTE, COMPLETIONS_ROUTE, ServerDialect, field_of
from onward._engines.servers.installs import find_program, output_of
from onward._engines.servers.recipe import HOST, SERVED_NAME, Recipe, Site
from onward._records.errors import OnwardError
from onward._records.requests import Request
from onward._records.results import Choice, ErrorCode, Outcome, RowError

_SLOTS = 8  # rows that it works on at once; each has its own cache when --max-model-len is given
_MOST_SLOTS = 256  # its own limit
_SEEDS = 2**32 - 1  # and this one means "random"
_SAMPLERS = [
    "penalties",
    "temperature",
    "min_p",
    "top_k",
    "top_p",
]  # vLLM's order; its own ends with temperature
_NEWER_SWITCHES = ("--offline", "--no-webui", "--jinja", "--no-context-shift", "--no-prefill-assistant")


class LlamacppRecipe(Recipe):
    title = "llama.cpp"
    metrics = MetricNames(work=("llamacpp:n_decode_total",))
    adapter_form = "a GGUF file"
    key_variable = "LLAMA_API_KEY"
    reports_prefill = True
    dtypes = ("auto",)  # the file decides
    reserved: ClassVar[Mapping[str, str | None]] = {
        **dict.fromkeys(
            ["--host", "--port", "--api-key", "--api-key-file", "--alias", "-a", "--context-shift"]
        ),
        **dict.fromkeys(["-m", "--model", "-hf", "--hf-repo"], "--model"),
        **dict.fromkeys(["--lora", "--lora-scaled"], "--adapter"),
        **dict.fromkeys(["-c", "--ctx-size"], "--max-model-len"),
        **dict.fromkeys(["-np", "--parallel"], "--concurrency"),
    }

    def command(self, site: Site) -> list[str]:
        program, length = self.locate(), self.engine.max_model_len
        argv = [
            program,
            "--model",
            site.model,
            "--host",
            HOST,
            "--port",
            str(site.port),
            "--alias",
            SERVED_NAME,
        ]
        argv += ["--metrics", "--parallel", str(self.concurrency)]
        argv += self.unless_given("--reasoning-format", "none")  # thoughts stay in the answer, as elsewhere
        # With no length given it fits one cache to the memory, which its slots then share.
        argv += ["--ctx-size", str(length * self.concurrency)] if length else []
        known = output_of([program, "--help"])
        argv += [flag for flag in (*_NEWER_SWITCHES, *["--kv-unified"] * (not length)) if flag in known]
        if site.adapters:
            argv += ["--lora-init-without-apply", "--lora", ",".join(site.adapters.values())]
        return argv

    def check_adapter(self, name: str) -> str:
        if not gguf.is_gguf(name) or "," in name:
            raise OnwardError(
                f"llama.cpp takes an adapter as a GGUF file with no comma in its path, not as {name}. "
                "Its convert_lora_to_gguf.py makes one."
            )
        gguf.read_metadata(Path(name))
        return gguf.digest(Path(name))

    def locate(self) -> str:
        if program := find_program("llama-server", self.engine.python):
            return program
        raise OnwardError(
            f"There is no llama-server {f'in {self.engine.python}' if self.engine.python else 'on PATH'}. "
            "Install llama.cpp, or name the folder that has it with --engine-python."
        )

    @property
    def concurrency(self) -> int:
        return min(self.engine.concurrency or _SLOTS, _MOST_SLOTS)


class LlamacppDialect(ServerDialect):
    # It has the two penalties, but counts the prompt's tokens in them too.
    lacks = ("min_tokens", "skip_special_tokens", "presence_penalty", "frequency_penalty")
    extras = frozenset({"add_generation_prompt", "grammar", "typical_p", "cache_prompt"})

    def limitation(self, request: Request) -> str | None:
        if request.is_scored or request.prompt_logprobs:
            return "llama.cpp gives no log-probabilities for a prompt, so it cannot score; use another engine"
        if request.images and not self.recipe.flags.has("--mmproj", "-mm"):
            return "llama.cpp needs the model's projector for images; add --engine-arg=--mmproj=FILE"
        if request.images and not self.is_chat(request):
            return "llama.cpp takes images only in a chat"
        if request.sampling.stop_token_ids and (request.images or request.tools):
            return "llama.cpp cannot honour stop_token_ids beside images or tools"
        return None

    async def complete(self, request: Request, wire: Wire) -> Outcome:
        if not (request.images or request.tools):  # the route for chats hides tokens that have no text
            request = self._within_length(await self.tokenized(request, wire))
        route = CHAT_ROUTE if request.chat else COMPLETIONS_ROUTE
        outcome = await wire.generate(route, self._body(request), request, stop_here=True)
        choices = tuple(_tidied(choice, request, outcome.completion_tokens) for choice in outcome.choices)
        return replace(outcome, choices=choices)

    async def tokenize(self, text: str, wire: Wire, *, add_special: bool) -> list[int]:
        data = await wire.ask("/tokenize", {"content": text, "add_special": add_special}, is_work=False)
        return list(field_of(data, "tokens"))

    async def render(self, request: Request, wire: Wire) -> tuple[list[int], str]:
        body = {"messages": messages_of(request)} | (request.extra or {})
        text = field_of(await wire.ask("/apply-template", body, is_work=False), "prompt")
        return await self.tokenize(text, wire, add_special=not self.has_own_bos(text)), text

    def _within_length(self, request: Request) -> Request:
        """It rounds a slot's length up to a multiple of 256."""
        length, tokens = self.recipe.engine.max_model_len, len(request.prompt_ids or ())
        if length is None:
            return request
        if tokens >= length:
            message = f"the prompt has {tokens} tokens, and the context has room for {length} with the answer"
            raise RowError(ErrorCode.PROMPT_TOO_LONG, message)
        max_tokens = min(request.sampling.max_tokens, length - tokens)
        return replace(request, sampling=replace(request.sampling, max_tokens=max_tokens))

    def _body(self, request: Request) -> Body:
        sampling = request.sampling
        # Token ids come only with log-probabilities.
        needs_ids = request.token_ids or bool(sampling.stop_token_ids)
        body = self.body(replace(request, logprobs=request.logprobs or needs_ids))
        body = without(body, "stop", "stop_token_ids", "repetition_penalty")
        if request.tools:
            body = without(body, "logprobs", "top_logprobs") | _named_tool(body)  # it will not stream both
        if not request.chat and sampling.json_schema is not None:
            body = without(body, "response_format") | {"json_schema": sampling.json_schema}
        if sampling.seed is not None:
            body["seed"] = sampling.seed % _SEEDS
        if sampling.repetition_penalty != 1:
            body |= {"repeat_penalty": sampling.repetition_penalty, "repeat_last_n": -1}
        adapters = enumerate(self.recipe.adapters)
        return body | {
            "lora": [{"id": number, "scale": float(name == request.adapter)} for number, name in adapters],
            "samplers": _SAMPLERS,
            "return_progress": True,
            "timings_per_token": True,  # the counts, in case we hang up before the end
        }


def _named_tool(body: Body) -> Body:
    """It reads `tool_choice` only as a word, and would take a named function for "auto"."""
    match body.get("tool_choice"):
        case {"function": {"name": name}}:
            tools = [tool for tool in body["tools"] if tool.get("function", {}).get("name") == name]
            if not tools:
                raise RowError(ErrorCode.REJECTED, f"tool_choice names {name}, which is not among the tools")
            return {"tools": tools, "tool_choice": "required"}
        case dict():
            raise RowError(ErrorCode.REJECTED, "llama.cpp cannot honour this kind of tool_choice")
    return {}


def _tidied(choice: Choice, request: Request, generated: int) -> Choice:
    """Its stream skips each token that ends within a character, and a list with gaps would mislead."""
    whole = len(choice.logprobs or ()) == generated
    return replace(
        choice,
        logprobs=choice.logprobs if whole and request.logprobs else None,
        token_ids=choice.token_ids if whole else None,
        top_logprobs=choice.top_logprobs if whole else None,
    )
