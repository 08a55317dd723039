"""The body fields that steer the choice of tokens, under the names that OpenAI and vLLM give them."""

from typing import Annotated, Any

import msgspec
import torch
from msgspec import Meta, Struct
from torch import Tensor

from onward._protocol.requests import TokenId
from onward._protocol.results import ErrorCode, RowError

_BARRED = -1e4  # finite, so that a row that bars every token is not taken for a corrupt model


class Constraint(Struct, frozen=True, forbid_unknown_fields=True):
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None


class Steering(Struct, frozen=True):
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    allowed_token_ids: Annotated[list[TokenId], Meta(min_length=1)] | None = None
    structured_outputs: Constraint | None = None

    def bias(self, vocabulary: int) -> Tensor | None:
        """What to add to the logits at every position."""
        biases, allowed = self.logit_bias or {}, self.allowed_token_ids or []
        if not biases and not allowed:
            return None
        if (highest := max([*biases, *allowed])) >= vocabulary:
            cause = f"the row steers token {highest}, but the model's are 0 to {vocabulary - 1}"
            raise RowError(ErrorCode.REJECTED, cause)
        bias = torch.full((vocabulary,), _BARRED if allowed else 0.0)
        bias[allowed] = 0.0
        bias[list(biases)] += torch.tensor(list(biases.values()))
        return bias


def steering_of(extra: dict[str, Any]) -> Steering:
    try:
        return msgspec.convert(extra, Steering, strict=False)  # JSON's keys are text
    except msgspec.ValidationError as error:
        raise RowError(ErrorCode.REJECTED, f"the torch engine cannot use a field: {error}") from None
