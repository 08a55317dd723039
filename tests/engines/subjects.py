"""The releases that can serve without a GPU: how each is started, and what it is known to lack."""

from dataclasses import dataclass, field
from pathlib import Path

from tests.engines.installs import VLLM_ARGS, VLLM_ENV, engine_of, installed

CONTEXT_TOKENS = 300  # not a round number, since llama.cpp rounds up
ADAPTED = ["q_proj", "v_proj", "down_proj"]

# On the CPU, vLLM 0.32 dies if its output layer is ready for adapters and a scored row shares a batch.
_VLLM = {"dtype": "float32", "engine_arg": [*VLLM_ARGS, "--lora-target-modules", "qkv_proj", *ADAPTED]}
_LLAMACPP = {"engine_arg": ["--threads 1", "--cache-type-k f32", "--cache-type-v f32"]}
_LLAMACPP_LACKS = {"score", "score a chat", "min_tokens", "frequency_penalty", "skip_special_tokens"}
_LMDEPLOY = ["--backend=pytorch", "--max-batch-size=8"]
_LMDEPLOY_LACKS = {"score a chat", "frequency_penalty", "stop_token_ids"}
_SGLANG = ["--device=cpu", "--attention-backend=torch_native", "--lora-backend=torch_native"]
_STAND_INS = {
    "PYTHONPATH": str(Path(__file__).with_name("standin")),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


@dataclass(frozen=True)
class Subject:
    name: str  # of a release
    options: dict
    env: dict = field(default_factory=dict)
    lacks: set = field(
        default_factory=set
    )  # it must refuse these by name; docs/engines.md has the same table
    quirks: set = field(default_factory=set)  # what it does in a way of its own, which the same page gives

    @property
    def engine(self):
        return engine_of(self.name)

    def all_options(self, model):
        python = {} if self.name == "torch" else {"engine_python": installed(self.name)}
        return (
            {"model": model, "engine": self.engine, "max_model_len": CONTEXT_TOKENS} | python | self.options
        )


SUBJECTS = [
    Subject("torch", {"dtype": "float32"}, lacks={"tool_choice"}),
    Subject("vllm", _VLLM, VLLM_ENV),
    Subject("vllm-0.29.0", _VLLM, VLLM_ENV),
    Subject(
        "vllm-0.5.3.post1",
        {"dtype": "float32"},
        VLLM_ENV | {"VLLM_CPU_KVCACHE_SPACE": "1"},
        lacks={"tools"},
        quirks={"no token ids", "no adapters on a CPU"},
    ),
    Subject("llamacpp", _LLAMACPP, lacks=_LLAMACPP_LACKS),
    Subject("llamacpp-8224", _LLAMACPP, lacks=_LLAMACPP_LACKS),
    Subject("llamacpp-7126", _LLAMACPP, lacks=_LLAMACPP_LACKS),
    Subject("llamacpp-5649", _LLAMACPP, lacks=_LLAMACPP_LACKS),
    Subject("lmdeploy", {"engine_arg": _LMDEPLOY}, _STAND_INS, _LMDEPLOY_LACKS),
    Subject("lmdeploy-0.12.3", {"engine_arg": _LMDEPLOY}, _STAND_INS, _LMDEPLOY_LACKS),
    Subject(
        "lmdeploy-0.7.0", {"engine_arg": [*_LMDEPLOY, "--chat-template=qwen"]}, _STAND_INS, _LMDEPLOY_LACKS
    ),
    Subject(
        "sglang",
        {"dtype": "float32", "engine_arg": [*_SGLANG, "--max-total-tokens=4096"]},
        _STAND_INS,
        quirks={"penalises only the answer"},
    ),
]
