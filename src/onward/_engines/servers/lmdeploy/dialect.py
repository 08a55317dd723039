"""How LMDeploy is asked."""

import json

from msgspec.structs import replace

from onward._engines.http.bodies import data_url, without
from onward._engines.http.dialect import Body, Rating, Wire
from onward._engines.http.scores import rate
from onward._engines.servers.dialect import ServerDialect, field_of
from onward._engines.servers.lmdeploy.recipe import LOGPROBS_MODE, LmdeployRecipe, has_biases
from onward._engines.servers.release import CHAT_ROUTE
from onward._protocol.requests import Request
from onward._protocol.results import Choice, Outcome


class LmdeployDialect(ServerDialect):
    """Everything is sent as a chat, since no other route has seeds, adapters, schemas and token ids."""

    recipe: LmdeployRecipe
    ignores = ("presence_penalty", "frequency_penalty")
    translates = ("min_tokens", "stop_token_ids")

    @property
    def _chats_in_ids(self) -> bool:
        """Older releases take a raw prompt as text, in place of the messages."""
        return not self.recipe.release.lacks(CHAT_ROUTE, "input_ids")

    def route_of(self, request: Request) -> str:
        return CHAT_ROUTE

    def extra_of(self, request: Request) -> Body:
        extra, release = super().extra_of(request), self.recipe.release
        match extra.get("chat_template_kwargs"):
            case {"enable_thinking": wanted, **rest} if release.lacks(CHAT_ROUTE, "chat_template_kwargs"):
                if rest.keys() <= {"thinking"}:
                    return without(extra, "chat_template_kwargs") | {"enable_thinking": wanted}
        return extra

    def limitation(self, request: Request) -> str | None:
        recipe, release, special = self.recipe, self.recipe.release, self.recipe.traits.special_tokens
        scored, schema = request.is_scored or request.prompt_logprobs, request.sampling.json_schema
        if scored and release.lacks("/generate", "logprob_start_len"):
            return recipe.too_old_for("scores")
        if request.prompt_ids is not None and not self._chats_in_ids:
            return recipe.too_old_for("a prompt of token ids")
        if request.images and not self.is_chat(request) and not self._chats_in_ids:
            return recipe.too_old_for("images in a raw prompt")
        if request.row >= 0 and self.is_chat(request) and recipe.would_ignore_template:
            return (
                f"{recipe.label} never reads a model's chat template, and has none of its own for this path. "
                "Name one with --engine-arg=--chat-template=NAME (`lmdeploy list` shows them), or upgrade it"
            )
        if (request.extra or {}).get("tool_choice") not in (
            None,
            "auto",
            "none",
        ) and not release.can_require_tool:
            return recipe.too_old_for("a tool_choice that requires a call")
        rated = request.logprobs or request.top_logprobs
        if rated and recipe.on_pytorch and release.lacks_flag(LOGPROBS_MODE):
            return recipe.too_old_for("logprobs on its PyTorch engine")
        if schema is not None and not (recipe.on_pytorch or release.turbomind_has_schemas):
            return f"{recipe.label} follows a schema only with --engine-arg=--backend=pytorch"
        if schema and release.misreads_schemas and "schema" in json.dumps(without(schema, "$schema")):
            return recipe.too_old_for('a JSON schema that holds the word "schema"')
        if special and not set(request.sampling.stop_token_ids) <= set(special.values()):
            return "LMDeploy takes only special tokens as stop_token_ids; give others as stop strings"
        if has_biases(request) and not recipe.on_pytorch:
            return "LMDeploy honours logit_bias only with --engine-arg=--backend=pytorch"
        if not scored:
            return None
        if request.adapter or self.is_chat(request):
            return "LMDeploy can score only plain text, and without an adapter"
        return None if recipe.on_pytorch else "LMDeploy scores only with --engine-arg=--backend=pytorch"

    async def complete(self, request: Request, wire: Wire) -> Outcome:
        if not request.chat and self._chats_in_ids:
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
        rated = request.logprobs or request.top_logprobs > 0
        gives_ids = not self.recipe.release.lacks(CHAT_ROUTE, "return_token_ids")
        if not request.chat:
            body |= {"messages": request.prompt or [], "input_ids": request.prompt_ids}
            body |= {"image_data": list(map(data_url, request.images))} if request.images else {}
        if sampling.json_schema and self.recipe.release.misreads_schemas:
            body["response_format"]["json_schema"]["schema"] = without(sampling.json_schema, "$schema")
        body |= self.named_tool_as_required(body)
        if sampling.temperature == 0:  # the server always samples, and TurboMind would divide by it
            body |= {"temperature": 1.0, "top_k": 1, "top_p": 1.0, "min_p": 0.0}
        body |= {
            "stop": [text for text, token in special.items() if token in sampling.stop_token_ids] or None,
            "min_new_tokens": sampling.min_tokens or None,
            "logprobs": rated,
            "top_logprobs": max(1, request.top_logprobs) if rated else None,  # up to 0.13, it needs both
            "return_token_ids": True,
            # Or it neither counts nor names the last token. That token's text is then ours to remove.
            "include_stop_str_in_output": gives_ids and not request.tools,
        }
        return self.known(CHAT_ROUTE, body)

    def _tidied(self, choice: Choice, request: Request) -> Choice:
        if choice.finish_reason == "stop" and choice.stop_reason is None and choice.token_ids:
            last, special = choice.token_ids[-1], self.recipe.traits.special_tokens
            closing = next((text for text, token in special.items() if token == last), self.recipe.traits.eos)
            reason = last if last in request.sampling.stop_token_ids else None
            choice = replace(choice, text=choice.text.removesuffix(closing or ""), stop_reason=reason)
        return choice if request.token_ids else replace(choice, token_ids=None)
