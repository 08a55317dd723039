"""The keywords of `LLM`, as `EngineArgs`."""

from collections.abc import Mapping
from typing import Any

from onward._frontends.scripts.engine_args import EngineArgs

_MEANING = (
    "tokenizer",
    "code_revision",
    "tokenizer_revision",
    "hf_overrides",
    "mm_processor_kwargs",
    "rope_scaling",
    "rope_theta",
    "logits_processors",
)
# Onward sees to these itself: it loads adapters and images, and needs the engine's counters.
_OURS = (
    "enable_lora",
    "max_lora_rank",
    "max_loras",
    "max_cpu_loras",
    "disable_log_stats",
    "disable_log_requests",
    "allowed_local_media_path",
    "use_tqdm_on_load",
)
_RETIRED = (  # vLLM's server would refuse to start with them
    "swap_space",
    "max_seq_len_to_capture",
    "max_context_len_to_capture",
    "use_v2_block_manager",
    "worker_use_ray",
    "num_scheduler_steps",
    "guided_decoding_backend",
    "disable_mm_preprocessor_cache",
    "device",
)
_DEFAULTS = {
    "tokenizer_mode": "auto",
    "pipeline_parallel_size": 1,
    "cpu_offload_gb": 0,
    "enforce_eager": False,
    "disable_custom_all_reduce": False,
    "skip_tokenizer_init": False,
    "swap_space": 4,
    "max_seq_len_to_capture": 8192,
}


def engine_args_of(model: str, keywords: Mapping[str, Any]) -> EngineArgs:
    defaults = _DEFAULTS | {"tokenizer": model}
    rest = {name: value for name, value in keywords.items() if value not in (None, {}, defaults.get(name))}
    for name in ("task", "runner", "convert"):
        if (kind := rest.pop(name, "auto")) not in ("auto", "generate", "none"):
            raise NotImplementedError(f"Onward generates and scores text, and cannot do {name}={kind!r}.")
    length = rest.pop("max_model_len", -1)
    general = {
        "revision": rest.pop("revision", None),
        "tp": rest.pop("tensor_parallel_size", 1),
        "dtype": str(rest.pop("dtype", "auto")),
        "max_model_len": None if length in (-1, "auto") else length,
        "batch_limit": rest.pop("max_num_seqs", None),
        "trust_remote_code": bool(rest.pop("trust_remote_code", False)),
    }
    return EngineArgs(
        model=model,
        library="vllm",
        meaning={name: rest.pop(name) for name in _MEANING if name in rest},
        unusable={name: rest.pop(name) for name in _RETIRED if name in rest},
        tuning={name: value for name, value in rest.items() if name not in _OURS},
        **general,
    )
