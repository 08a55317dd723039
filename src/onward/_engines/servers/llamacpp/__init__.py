"""llama.cpp."""

from onward._engines.http.dialect import Owner
from onward._engines.servers.llamacpp.dialect import LlamacppDialect
from onward._engines.servers.llamacpp.recipe import LlamacppRecipe
from onward._engines.servers.spec import EngineSpec

SPEC = EngineSpec(
    name="llamacpp",
    recipe=LlamacppRecipe,
    dialect=LlamacppDialect,
    at_url=Owner(ignores=("repetition_penalty", "min_tokens", "stop_token_ids", "skip_special_tokens")),
    module=None,
    spellings={
        "batch": "--parallel",
        "prefill": "--ubatch-size",
        "context": "--ctx-size",
        "gpu_layers": "--n-gpu-layers",
        "port": "--port",
    },
    log_marks=("llama_model_load", "llama_context", "ggml_", "ggml-cuda"),
    log_rank=2,  # vLLM has some of its kernels
)
