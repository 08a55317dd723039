"""How LMDeploy is launched."""

import functools
from collections.abc import Mapping
from typing import ClassVar

from onward._engines.accelerators import Vendor, vendor
from onward._engines.http.counters import MetricNames
from onward._engines.model_files import MODEL, local_folder
from onward._engines.servers.flags import Flags, MemoryShare
from onward._engines.servers.lmdeploy.release import LmdeployRelease, has_template_for, read_release
from onward._engines.servers.recipe import HOST, REASONING_PARSER, SERVED_NAME, TOOL_PARSER, Recipe, Site
from onward._protocol.errors import OnwardError
from onward._protocol.remedies import Remedy
from onward._protocol.requests import Request

LOGPROBS_MODE = "--logprobs-mode"

_SCORING, _BIASES, _SCHEMAS = "scoring", "biases", "schemas"  # features, which need its PyTorch engine
_TRUST_CODE = "--trust-remote-code"

_STANDBY_IMPORTS = ("lmdeploy.cli", "lmdeploy.serve.openai.api_server")


class LmdeployRecipe(Recipe):
    title = "LMDeploy"
    oldest = "0.7.0"
    metrics = MetricNames(
        work=("lmdeploy:generation_tokens_total", "lmdeploy:prompt_tokens_total"),
        generated="lmdeploy:generation_tokens_total",
        running="lmdeploy:num_requests_running",
    )
    batch_flag = "--max-batch-size"
    dtypes = ("auto", "bfloat16", "float16")
    # Of the memory that the weights leave free, and all for the cache, so the steps are longer than vLLM's.
    memory_share = MemoryShare(flag="--cache-max-entry-count", usual=0.8, step=0.2, lowest=0.1, highest=0.9)
    reserved: ClassVar[Mapping[str, str | None]] = {
        **dict.fromkeys(
            ["--server-name", "--server-port", "--api-keys", "--model-name", "--disable-metrics"]
        ),
        "--max-concurrent-requests": "--concurrency",
        "--revision": "a folder as --model",
        "--adapters": "--adapter",
        "--tp": "--tp",
        "--session-len": "--max-model-len",
        "--dtype": "--dtype",
    }
    tool_parsers: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "hermes": ("qwen",),
        "qwen-xml": ("qwen3coder",),
        "glm": ("glm47",),
        "llama3": ("llama3",),
    }
    reasoning_parsers: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "qwen3": ("default",),
        "deepseek-r1": ("default", "deepseek-r1"),
        "deepseek-v3": ("deepseek-v3",),
        "glm": ("default",),
    }

    @functools.cached_property
    def release(self) -> LmdeployRelease:
        return read_release(self.package)

    def command(self, site: Site) -> list[str]:
        argv = self.package.running("lmdeploy", key_flag="--api-keys", imports=_STANDBY_IMPORTS)
        argv += ["serve", "api_server", site.model]
        argv += ["--server-name", HOST, "--server-port", str(site.port), "--model-name", SERVED_NAME]
        argv += ["--tp", str(self.engine.tp), "--dtype", self.task.dtype]
        argv += self.unless_given("--session-len", self.engine.max_model_len)
        argv += self.unless_given("--backend", "pytorch" if self.on_pytorch else None)
        argv += self.unless_given(TOOL_PARSER, self.tool_parser)
        argv += self.unless_given(REASONING_PARSER, self.reasoning_parser)
        argv += self.if_known(LOGPROBS_MODE, "raw_logprobs")
        argv += self.unless_given("--device", "ascend" if vendor() is Vendor.ASCEND else None)
        argv += ["--enable-metrics"] * ("--enable-metrics" in self.release.flags)
        adapters = [f"{name}={path}" for name, path in site.adapters.items()]
        return argv + (["--adapters", *adapters] if adapters else [])

    def translated(self, flags: Flags) -> Flags:
        """The releases that have no such flag always trust a model's code."""
        if _TRUST_CODE in self.release.flags:
            return flags
        return Flags(tuple(word for word in flags.words if word != _TRUST_CODE))

    def has_builtin_template(self, model_has_template: bool) -> bool:
        if model_has_template and self.release.reads_model_template:
            return False
        return has_template_for(self.package, str(local_folder(self.task.model, MODEL) or self.task.model))

    @property
    def would_ignore_template(self) -> bool:
        """It would send a chat's text to the model bare, and say so only in its log."""
        given = self.flags.has(*self.template_flags) or self.engine.has_builtin_template
        return not (given or self.release.reads_model_template)

    def variables(self) -> Mapping[str, str]:
        return {"UVICORN_LOG_LEVEL": "warning"}  # or each poll is a line

    def forced_variables(self) -> Mapping[str, str]:
        """Its PyTorch engine runs its ranks on Ray. In a Ray of its own, they end when it does."""
        return {} if self.flags.has("--nnodes") else {"RAY_ADDRESS": "local"}

    def switch(self, remedy: Remedy) -> list[str]:
        return ["--eager-mode"] if remedy is Remedy.EAGER and self.on_pytorch else []

    def features_for(self, request: Request) -> set[str]:
        scored = request.is_scored or request.prompt_logprobs
        schema = request.sampling.json_schema is not None and not self.release.turbomind_has_schemas
        needs = {_SCORING: scored, _BIASES: has_biases(request), _SCHEMAS: schema}
        return super().features_for(request) | {feature for feature, needed in needs.items() if needed}

    def check(self) -> None:
        super().check()
        if self.task.adapter and not self.on_pytorch:
            raise OnwardError("TurboMind takes no adapters. Leave out --backend, or merge the adapter.")

    def takes_adapter(self, name: str) -> bool:
        return self.on_pytorch and name in self.adapters

    @property
    def on_pytorch(self) -> bool:
        """TurboMind is faster, but has no adapters and no scores, and ignores `logit_bias` in silence."""
        needed = bool(self.adapters or {_SCORING, _BIASES, _SCHEMAS} & set(self.engine.features))
        needed = needed or vendor() is not Vendor.NVIDIA
        return self.flags.value("--backend") == "pytorch" if self.flags.has("--backend") else needed


def has_biases(request: Request) -> bool:
    return bool((request.extra or {}).get("logit_bias"))
