"""Checks of a model's sizes: whether it splits over the ranks, and whether it fits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from onward._diagnosis.nvml import Gpu
from onward._engines.embedded.architectures import check_ranks, context_length
from onward._engines.servers.catalog import GGUF_SERVERS, PYTHON_SERVERS
from onward._engines.servers.flags import Flags
from onward._preflight import host
from onward._preflight.findings import Finding, fine, has_usual_layout, problem, refusal, size
from onward._preflight.weights import Weights
from onward._protocol.errors import OnwardError
from onward._protocol.settings import EngineSettings, Settings

Config = dict[str, Any]

USABLE_SHARE = 0.9  # of a GPU; the engines' own default, which leaves room for activations
_UNLOADED_SHARE = 0.2  # of a checkpoint, at most: draft heads and other parts that an engine may skip
_MOST_RANKS = 64


@dataclass(frozen=True)
class Shape:
    """0 stands for a size that the configuration does not give."""

    heads: int
    kv_heads: int
    vision_heads: int
    vision_type: str
    hidden: int
    intermediate: int
    layers: int
    head_size: int
    plain_cache: bool  # every layer keeps keys and values for the whole context

    def token_bytes(self, tp: int, width: int) -> int:
        """Of the KV cache, on each rank."""
        return 2 * self.layers * max(1, self.kv_heads // tp) * self.head_size * width


def shape_of(config: Config) -> Shape:
    text = _part(config, "text_config", "llm_config", "language_config") or config
    heads = _number(text, "num_attention_heads", "n_head")
    hidden = _number(text, "hidden_size", "n_embd")
    windowed = text.get("sliding_window") and text.get("use_sliding_window") is not False
    kinds = text.get("layer_types")
    mixed = isinstance(kinds, list) and any(kind != "full_attention" for kind in kinds)
    return Shape(
        heads=heads,
        kv_heads=_number(text, "num_key_value_heads", "multi_query_group_num", "multi_query") or heads,
        vision_heads=_number(_part(config, "vision_config"), "num_attention_heads", "num_heads"),
        vision_type=str(_part(config, "vision_config").get("model_type")),
        hidden=hidden,
        intermediate=_number(text, "intermediate_size"),
        layers=_number(text, "num_hidden_layers", "n_layer"),
        head_size=_number(text, "head_dim") or hidden // max(heads, 1),
        plain_cache=not (windowed or mixed or text.get("kv_lora_rank")),
    )


def check_split(settings: Settings, config: Config) -> Iterator[Finding]:
    engine, shape = settings.engine, shape_of(config)
    tp = engine.tp
    if tp == 1 or not shape.heads:
        return
    if engine.name == "torch":
        try:
            check_ranks(settings.task.model, config, tp)
        except OnwardError as error:
            yield refusal(error, "heads-not-divisible")
            return
    working = [str(ranks) for ranks in range(1, _MOST_RANKS + 1) if not uneven(shape, ranks, engine)]
    if parts := uneven(shape, tp, engine):
        certain = shape.heads % tp != 0 and engine.name in PYTHON_SERVERS and has_usual_layout(engine)
        text = f"--tp {tp} does not divide the model's {parts}."
        yield problem("heads-not-divisible", text, f"Pass a --tp of {', '.join(working)}.", fatal=certain)
    else:
        yield fine(f"The model's {shape.heads} attention heads split over {tp} ranks.")
    if engine.name == "lmdeploy" and shape.vision_heads:
        text = "LMDeploy is known to hang on vision models with --tp above 1. Onward restarts it if so."
        yield problem("rank-stall", text, "Pass --tp 1 if the model fits one GPU.")


def check_context(settings: Settings, config: Config) -> Iterator[Finding]:
    asked, own = settings.engine.max_model_len, context_of(config)
    if asked and own and asked > own:
        text = f"--max-model-len is {asked}, and the model has a context of {own} tokens."
        yield problem(None, text, f"Pass --max-model-len {own}.")


def check_fit(settings: Settings, config: Config, weights: Weights, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    """Without GPUs, the model must fit the host's RAM."""
    width = float_bytes(settings)
    needed = weights.loaded_bytes(width)
    if not gpus:
        text = (
            f"The weights take at least {size(needed)}, and a job may use {size(host.memory_bytes())} of RAM."
        )
        fix = "Ask for more RAM, or use a smaller model."
        yield fine(text) if needed < host.memory_bytes() else problem("host-oom-kill", text, fix)
        return
    tp, largest = settings.engine.tp, max(gpu.total_bytes or 0 for gpu in gpus)
    if not largest:
        return
    text = f"The weights take {size(needed / tp)} of each GPU's {size(largest)}."
    if (room := largest * USABLE_SHARE - needed / tp) > 0:
        yield fine(text)
        yield from _check_cache(settings, config, room, width)
        return
    enough = (n for n in range(tp, _MOST_RANKS) if needed / n < largest * USABLE_SHARE)
    ranks = next((n for n in enough if not uneven(shape_of(config), n, settings.engine)), None)
    certain = needed * (1 - _UNLOADED_SHARE) / tp > largest and has_usual_layout(settings.engine)
    fix = f"Pass --tp {ranks}, or use a quantised model." if ranks else "Use a smaller or quantised model."
    yield problem("gpu-oom", text, fix, fatal=certain and settings.engine.name not in GGUF_SERVERS)


def _check_cache(settings: Settings, config: Config, room_bytes: float, width: int) -> Iterator[Finding]:
    shape, engine = shape_of(config), settings.engine
    token_bytes = shape.token_bytes(engine.tp, width)
    context = engine.max_model_len or context_of(config)
    if not (token_bytes and context and shape.plain_cache):
        return
    tokens = int(room_bytes // token_bytes)
    text = f"The KV cache has room for about {tokens:,} tokens, and the context is {context:,}."
    if tokens >= context or (engine.name == "torch" and not engine.max_model_len):  # which cuts it to fit
        yield fine(text)
    else:
        fix = f"Pass --max-model-len {1 << max(tokens, 1).bit_length() - 1}, or a higher --tp."
        yield problem("kv-cache-too-small", text, fix)


def float_bytes(settings: Settings) -> int:
    return 4 if settings.task.dtype in ("float32", "fp32", "float") else 2


def uneven(shape: Shape, ranks: int, engine: EngineSettings) -> str | None:
    if shape.heads % ranks:
        return f"{shape.heads} attention heads"
    if shape.kv_heads % ranks and ranks % shape.kv_heads:  # with more ranks than these, each is copied
        return f"{shape.kv_heads} key-value heads"
    splits_vision = shape.vision_heads % ranks and _splits_vision_heads(shape, engine)
    return f"{shape.vision_heads} vision heads" if splits_vision else None


def _splits_vision_heads(shape: Shape, engine: EngineSettings) -> bool:
    """TurboMind places whole layers, and vLLM leaves InternViT's attention whole if it must."""
    if engine.name == "lmdeploy":
        return Flags(engine.args).value("--backend") == "pytorch"
    return not (engine.name == "vllm" and shape.vision_type.startswith("intern_vit"))


def context_of(config: Config) -> int | None:
    try:
        return context_length(_part(config, "llm_config") or config)
    except (TypeError, AttributeError):  # sizes of the wrong type, which the engine will name
        return None


def _part(config: Config, *keys: str) -> Config:
    return next((config[key] for key in keys if isinstance(config.get(key), dict)), {})


def _number(config: Config, *keys: str) -> int:
    return next((int(config[key]) for key in keys if isinstance(config.get(key), int) and config[key] > 0), 0)
