"""PEFT adapters: ordinary LoRA read into plain matrices, and every other kind through PEFT itself."""

import copy
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from onward._engines.embedded.linear import Lora, LowRank
from onward._engines.model_files import adapter_folder
from onward._protocol.errors import OnwardError

_PREFIX = "base_model.model."
_LORA_KEY = re.compile(rf"{re.escape(_PREFIX)}(.+)\.lora_[AB]\.weight")

# Settings that `read_lora` applies, or that mean nothing once the matrices are trained. If any
# other is switched on, even one that PEFT gains later, the adapter goes through PEFT.
_UNDERSTOOD = frozenset(
    {"peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "fan_in_fan_out"}
    | {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout"}
    | {"task_type", "inference_mode", "base_model_name_or_path", "revision", "auto_mapping", "peft_version"}
    | {"megatron_core", "qalora_group_size", "eva_config"}
)
_HARMLESS_VALUES = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


class NeedsPeftError(OnwardError):
    def __init__(self, name: str, feature: str) -> None:
        super().__init__(
            f"The adapter {name} is not an ordinary LoRA of this model's linear layers: it has {feature}. "
            "If it is for this model, pass --engine-arg=--plain, which runs it through PEFT."
        )


@contextmanager
def _opened(name: str) -> Iterator[tuple[Path, dict[str, Tensor]]]:
    """Whatever goes wrong with an adapter's files is that adapter's fault, not the engine's."""
    try:
        folder = adapter_folder(name)
        if (weights := folder / "adapter_model.safetensors").exists():
            yield folder, load_file(weights)
        else:
            yield folder, torch.load(folder / "adapter_model.bin", map_location="cpu", weights_only=True)
    except OnwardError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise OnwardError(
            f"Cannot load the adapter {name} ({type(error).__name__}: {cause}). "
            "Check that its files are whole and that it was trained on this model."
        ) from error


def read_lora(name: str, shapes: dict[str, tuple[int, ...]]) -> Lora:
    """`shapes` has the (outputs, inputs) of each layer that may be adapted."""
    with _opened(name) as (folder, tensors):
        config = json.loads((folder / "adapter_config.json").read_bytes())
        if config["peft_type"] != "LORA":
            raise NeedsPeftError(name, f"peft_type={config['peft_type']}")
        for key, value in config.items():
            if value and key not in _UNDERSTOOD and value not in _HARMLESS_VALUES.get(key, ()):
                raise NeedsPeftError(name, f"{key}={value}")
        if not tensors:
            raise ValueError("it holds no weights")
        layers = set()
        for key in tensors:
            if not (match := _LORA_KEY.fullmatch(key)) or match[1] not in shapes:
                raise NeedsPeftError(name, key)
            layers.add(match[1])
        return {layer: _low_rank(layer, shapes[layer], tensors, config) for layer in sorted(layers)}


def _low_rank(layer: str, shape: tuple[int, ...], tensors: dict[str, Tensor], config: Any) -> LowRank:
    down, up = (tensors[f"{_PREFIX}{layer}.lora_{half}.weight"] for half in "AB")
    rank = _by_pattern(config.get("rank_pattern"), layer, config["r"])
    alpha = _by_pattern(config.get("alpha_pattern"), layer, config["lora_alpha"])
    if (up.shape, down.shape) != ((shape[0], rank), (rank, shape[1])):
        raise ValueError(
            f"{layer} is {shape}, but its rank {rank} update is {(*up.shape,)} x {(*down.shape,)}"
        )
    return LowRank(down, up, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _by_pattern(patterns: dict[str, float] | None, layer: str, default: float) -> float:
    matches = (value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", layer))
    return next(matches, default)


def with_peft(model: nn.Module, name: str) -> Any:
    """Return an adapted twin of the model. PEFT edits a model in place, and other rows need the original."""
    if find_spec("peft") is None:
        raise OnwardError(f"The adapter {name} needs a package that is missing. Run: pip install peft")
    from peft import PeftConfig, get_peft_model

    with _opened(name) as (folder, tensors):
        config = PeftConfig.from_pretrained(str(folder))
        config.inference_mode = True
        replaced = {key.removeprefix(_PREFIX).replace(".base_layer.", ".") for key in tensors}
        twin: Any = get_peft_model(_twin(model, replaced), config)
        loaded = twin.load_adapter(str(folder), "default", torch_device="cpu")
        if not config.is_prompt_learning and (strays := loaded.unexpected_keys + loaded.missing_keys):
            raise ValueError(f"its layers are not the model's, first at {strays[0]}")
        return twin.eval()


def _twin(model: nn.Module, replaced: set[str]) -> Any:
    """Copy the modules but share the weights, apart from those about to be overwritten."""
    weights = list(model.named_parameters(remove_duplicate=False))
    own = {id(weight) for name, weight in weights if name in replaced}
    return copy.deepcopy(model, {id(w): copy.copy(w) for _, w in weights if id(w) not in own})
