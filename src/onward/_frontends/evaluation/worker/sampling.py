"""The arguments of transformers' `generate`, as Onward's sampling. Imports no library."""

from .errors import UnusableError
from .rows import Json

_SAME_NAME = ("repetition_penalty",)
_WHEN_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}  # transformers' defaults
_RENAMED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "num_return_sequences": "n"}
_HANDLED = {"do_sample", "eos_token_id", *_SAME_NAME, *_WHEN_SAMPLING, *_RENAMED}
_HARMLESS = {
    "_from_model_config",
    "attention_mask",
    "attn_implementation",
    "bos_token_id",
    "cache_implementation",
    "chat_format",
    "max_length",
    "max_window_size",
    "output_attentions",
    "output_hidden_states",
    "pad_token_id",
    "token_type_ids",
    "transformers_version",
    "use_cache",
}
_NEUTRAL = {"num_beams": 1, "length_penalty": 1.0, "no_repeat_ngram_size": 0, "typical_p": 1.0}


def sampling_of(models_own: Json, given: Json) -> Json:
    """OpenCompass turns the model's own sampling off, and leaves its other defaults on."""
    asked = {**models_own, "do_sample": False, **given}
    asked = {name: value for name, value in asked.items() if name not in _HARMLESS and value is not None}
    if others := [name for name in asked if name not in _HANDLED and asked[name] != _NEUTRAL.get(name)]:
        raise UnusableError(
            f"No engine generates with {', '.join(f'{name}={asked[name]!r}' for name in others)}. "
            "Take it out of generation_kwargs, or set it to None there if it is the model's own."
        )
    sampling = {_RENAMED.get(name, name): asked[name] for name in (*_SAME_NAME, *_RENAMED) if name in asked}
    if asked.get("do_sample"):
        sampling |= {name: asked.get(name, default) for name, default in _WHEN_SAMPLING.items()}
    if (ends := given.get("eos_token_id")) is not None:
        sampling |= {"ignore_eos": True, "stop_token_ids": [ends] if isinstance(ends, int) else list(ends)}
    return sampling
