"""The dialect for a server that Onward has no recipe for: OpenAI's, with vLLM's names for the rest."""

from collections.abc import Sequence

from onward._engines.http.bodies import asked_for, generation_body, prompt_of
from onward._engines.http.dialect import Listing, Rated, Rating, Wire
from onward._engines.http.refusals import MissingTemplateError, RetryableError
from onward._engines.http.scores import echo_body, read_echo, read_score
from onward._records.errors import NoChatTemplateError
from onward._records.requests import Request
from onward._records.results import Outcome

# Fields that a server takes without a word and then ignores, by the owner that it lists for its model.
_IGNORED_BY = {
    "llamacpp": ("repetition_penalty", "min_tokens", "stop_token_ids", "skip_special_tokens"),
    "lmdeploy": ("presence_penalty", "frequency_penalty", "min_tokens", "stop_token_ids"),
}


class PlainDialect:
    models_route = "/models"

    def __init__(self, model: str) -> None:
        self._model = model
        self._owner = ""
        self._can_chat = True

    def meet(self, listing: Listing) -> None:
        self._owner = listing.owner or ""

    def objection(self, request: Request) -> str | None:
        if request.adapter:
            return "a server cannot be given an adapter; name it in --model"
        if request.continuations and (request.prompt is None or request.images):
            return "a server can score only plain text, not a chat or an image"
        if request.prompt_logprobs and (self._is_chat(request) or request.images):
            return "a server gives prompt_logprobs only for plain text, not for a chat or an image"
        if request.images and not self._is_chat(request):
            return "a server takes images only in a chat; leave out --raw"
        if ignored := asked_for(request.sampling, _IGNORED_BY.get(self._owner, ())):
            return f"this server ({self._owner}) would ignore {', '.join(ignored)}"
        return None

    def samples_together(self, request: Request) -> bool:
        return True

    async def generate(self, request: Request, wire: Wire) -> Outcome:
        chat = self._is_chat(request)
        body = generation_body(request, self._model, chat=chat)
        if self._owner == "vllm" and (request.token_ids or request.top_logprobs):
            body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        try:
            return await wire.generate("/chat/completions" if chat else "/completions", body, request)
        except MissingTemplateError:
            if request.messages is not None or request.images or not chat:
                raise NoChatTemplateError(self._model) from None
            self._can_chat = False
            return await self.generate(request, wire)

    async def score(self, request: Request, wire: Wire) -> Outcome:
        context, scores, context_tokens = request.prompt or "", [], 0
        for continuation in request.continuations:  # in turn, so that the server's prefix cache can help
            data = await wire.ask("/completions", echo_body(context + continuation, self._model))
            score, context_tokens = read_score(data, context, continuation)
            scores.append(score)
        return Outcome(scores=tuple(scores), prompt_tokens=context_tokens)

    async def rate_texts(self, request: Request, texts: Sequence[Rated], wire: Wire) -> list[list[Rating]]:
        rated = []
        for tokens, first in texts:
            ratings = read_echo(await wire.ask("/completions", echo_body(tokens, self._model)))
            if len(ratings) != len(tokens):
                raise RetryableError(f"it rated {len(ratings)} tokens of {len(tokens)}")
            rated.append(ratings[first:])
        return rated

    async def prompt_logprobs(self, request: Request, wire: Wire) -> tuple[float | None, ...]:
        data = await wire.ask("/completions", echo_body(prompt_of(request), self._model))
        return tuple(rating.logprob for rating in read_echo(data))

    def _is_chat(self, request: Request) -> bool:
        return request.messages is not None or (request.chat and self._can_chat and not request.prompt_ids)
