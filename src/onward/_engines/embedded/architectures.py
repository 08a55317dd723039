"""What a model's configuration says about how it can be run.

Packing rows into one batch is silently wrong for a model that mixes tokens anywhere but in plain
causal attention. So the batched path takes only the architectures that the tests compare with
transformers, and everything else takes the plain path.
"""

from typing import Any

from onward._protocol.errors import OnwardError

Config = dict[str, Any]

SHARDABLE = frozenset({"gemma", "gpt2", "granite", "llama", "mistral", "qwen2", "qwen3", "smollm3"})
BATCHED = SHARDABLE | {"gpt_neox", "mixtral", "olmo2", "phi3", "qwen3_moe"}
TILED_VISION = frozenset({"idefics3", "smolvlm"})

# The other kinds change with the longest sequence in the batch.
_STATIC_ROPES = ("default", "linear", "llama3", "yarn")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


def _text_config(config: Config) -> Config:
    return config.get("text_config") or config


def _rope(text: Config) -> tuple[str, Config]:
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    return rope.get("rope_type") or rope.get("type") or "default", rope


def context_length(config: Config) -> int | None:
    """None for a model without a limit of its own, such as a state-space model."""
    text = _text_config(config)
    length: int | None = next((text[key] for key in _CONTEXT_KEYS if text.get(key)), None)
    if length is None or length < 0:
        return None
    kind, rope = _rope(text)
    if kind in ("dynamic", "yarn"):
        trained = rope.get("original_max_position_embeddings") or length
        return max(length, int(trained * (rope.get("factor") or 1)))
    return length


def has_rotary_positions(config: Config) -> bool:
    """Such a model can be run past its context, if badly. One with a table of positions cannot."""
    return any(("rope" in key or "rotary" in key) and value for key, value in _text_config(config).items())


def why_not_batched(config: Config, context: int) -> str | None:
    text = _text_config(config)
    if text is not config and config["model_type"] not in TILED_VISION:
        return f"its architecture is {config['model_type']}"
    if text["model_type"] not in BATCHED:
        return f"its architecture is {text['model_type']}"
    if config.get("quantization_config"):
        return "it is quantised"
    if text.get("use_bidirectional_attention") or text.get("is_causal") is False:
        return "its attention is not causal"
    slides = "sliding_attention" in (text.get("layer_types") or ["sliding_attention"])
    if slides and (window := text.get("sliding_window") or context) < context:
        return f"it has a sliding window of {window} tokens"
    if (rope := _rope(text)[0]) not in _STATIC_ROPES:
        return f"it has {rope} rotary scaling"
    return None


def check_ranks(model: str, config: Config, ranks: int) -> None:
    """`config` may be the bare config.json, which omits whatever is at its default."""
    if ranks == 1:
        return
    text = _text_config(config)
    if (kind := text.get("model_type", "llama")) not in SHARDABLE:
        raise OnwardError(
            f"The torch engine cannot split {model} ({kind}) over ranks; it can split "
            f"{', '.join(sorted(SHARDABLE))}. Use --tp 1."
        )
    heads = text.get("num_attention_heads") or text.get("n_head")
    if heads and (kv_heads := text.get("num_key_value_heads") or heads) % ranks:
        divisors = ", ".join(str(n) for n in range(1, kv_heads + 1) if kv_heads % n == 0)
        raise OnwardError(
            f"{model} has {heads} attention heads and {kv_heads} key-value heads, "
            f"which --tp {ranks} does not divide. These values work: {divisors}."
        )
