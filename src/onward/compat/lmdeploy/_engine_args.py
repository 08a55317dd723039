"""An engine config, as `EngineArgs`."""

from onward._frontends.scripts.engine_args import EngineArgs
from onward.compat.lmdeploy.messages import PytorchEngineConfig, TurbomindEngineConfig, VisionConfig

EngineConfig = TurbomindEngineConfig | PytorchEngineConfig

_MEANING = ("hf_overrides", "rope_scaling_factor")
_TUNING = (
    "model_format",
    "dp",
    "ep",
    "cp",
    "cache_max_entry_count",
    "cache_block_seq_len",
    "block_size",
    "num_gpu_blocks",
    "enable_prefix_caching",
    "quant_policy",
    "max_prefill_token_num",
    "num_tokens_per_iter",
    "max_prefill_iters",
    "download_dir",
    "language_model_only",
    "communicator",
    "device_type",
    "eager_mode",
    "distributed_executor_backend",
    "logprobs_mode",
)
_FLAG_NAMES = {"block_size": "cache_block_seq_len", "device_type": "device"}
_NOT_PASSED_ON = ("cache_chunk_size", "async_", "prefill_interval", "num_cpu_blocks")


def engine_args_of(model: str, config: EngineConfig, vision: VisionConfig | None, trust: bool) -> EngineArgs:
    changed = _changed(config)
    if "devices" in changed:
        raise NotImplementedError("Onward does not read `devices`. Set CUDA_VISIBLE_DEVICES instead.")
    if "use_logn_attn" in changed:
        raise NotImplementedError("Onward cannot apply `use_logn_attn`: no server has a flag for it.")
    tuning = {_FLAG_NAMES.get(name, name): changed[name] for name in _TUNING if name in changed}
    if isinstance(config, PytorchEngineConfig):
        tuning["backend"] = "pytorch"
    if vision and vision.max_batch_size != 1:
        tuning["vision_max_batch_size"] = vision.max_batch_size
    return EngineArgs(
        model=model,
        library="lmdeploy",
        revision=config.revision,
        tp=config.tp,
        dtype=config.dtype,
        max_model_len=config.session_len,
        batch_limit=config.max_batch_size,
        trust_remote_code=trust,
        tuning=tuning,
        meaning={name: changed[name] for name in _MEANING if name in changed},
        unusable={name: changed[name] for name in _NOT_PASSED_ON if name in changed},
    )


def _changed(config: EngineConfig) -> dict[str, object]:
    defaults = vars(type(config)())
    return {name: getattr(config, name) for name in defaults if getattr(config, name) != defaults[name]}
