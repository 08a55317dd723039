"""Which engine a script gets, and which of its settings."""

import pytest

from onward._frontends.scripts import engine_args
from onward._frontends.scripts.vllm_args import engine_args_of as vllm_args
from onward._protocol.errors import UsageError
from onward.compat.lmdeploy import PytorchEngineConfig, TurbomindEngineConfig
from onward.compat.lmdeploy._engine_args import engine_args_of as lmdeploy_args

TURBOMIND = lmdeploy_args(
    "m", TurbomindEngineConfig(tp=8, session_len=99, cache_max_entry_count=0.95), None, False
)


@pytest.fixture
def machine(monkeypatch):
    def make(gpus, *installed):
        monkeypatch.setattr(engine_args, "visible_gpus", lambda: list(map(str, range(gpus))))
        monkeypatch.setattr(engine_args, "sees_gpu", lambda: gpus > 0)
        monkeypatch.setattr(engine_args, "find_package", lambda python, name: name in installed)

    return make


@pytest.mark.parametrize(
    ("gpus", "installed", "given", "engine", "tp", "args", "left_out"),
    [
        (8, "lmdeploy", {}, "lmdeploy", 8, ["--cache-max-entry-count=0.95"], None),
        (8, "vllm", {}, "auto", 8, [], "cache_max_entry_count=0.95"),
        (0, "lmdeploy", {}, "auto", 1, [], "tp=8, cache_max_entry_count=0.95"),
        (8, "lmdeploy", {"engine": "vllm"}, "vllm", 8, [], "cache_max_entry_count=0.95"),
        (8, "lmdeploy", {"engine_command": "x {port}"}, "auto", 1, [], "tp=8, max_model_len=99, cache_max"),
    ],
)
def test_settings_go_only_where_they_mean_the_same(
    machine, gpus, installed, given, engine, tp, args, left_out
):
    machine(gpus, installed)
    translation = engine_args.translate(TURBOMIND, given)
    assert (translation.options.engine, translation.options.tp, translation.options.engine_arg) == (
        engine,
        tp,
        args,
    )
    assert left_out in translation.notice if left_out else translation.notice is None


def test_keywords_become_the_flags_of_their_own_server(machine):
    machine(1, "vllm", "lmdeploy")
    keywords = {
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "limit_mm_per_prompt": {"image": 2},
        "disable_log_stats": True,  # would blind the watchdog
        "swap_space": 16,
    }
    translation = engine_args.translate(vllm_args("m", keywords), {"engine_arg": ["--mine"]})
    flags = ["--enforce-eager", "--no-enable-prefix-caching", '--limit-mm-per-prompt={"image": 2}', "--mine"]
    assert translation.options.engine_arg == flags and "swap_space=16" in translation.notice
    translation = engine_args.translate(
        lmdeploy_args("m", PytorchEngineConfig(eager_mode=True), None, True), {}
    )
    assert translation.options.engine_arg == ["--trust-remote-code", "--eager-mode", "--backend=pytorch"]


@pytest.mark.parametrize(
    ("engine", "args", "concurrency"),
    [
        ("vllm", ["--max-num-seqs=600"], None),
        ("sglang", ["--max-running-requests=600"], None),
        ("lmdeploy", ["--max-batch-size=600"], None),
        ("torch", [], 600),
        ("http://localhost:1/v1", [], 600),
    ],
)
def test_a_scripts_batch_limit_reaches_the_engine(machine, engine, args, concurrency):
    machine(8, "vllm", "lmdeploy")
    for asked in (
        vllm_args("m", {"max_num_seqs": 600}),
        lmdeploy_args("m", TurbomindEngineConfig(max_batch_size=600), None, False),
    ):
        options = engine_args.translate(asked, {"engine": engine}).options
        assert (options.engine_arg, options.concurrency, options.tp) == (args, concurrency, 1)


def test_a_setting_that_changes_answers_is_never_left_out(machine):
    machine(0)
    with pytest.raises(UsageError, match="rope_theta=5 would change the answers"):
        engine_args.translate(vllm_args("m", {"rope_theta": 5}), {})


def test_a_revision_becomes_the_folder_that_holds_it(machine, monkeypatch):
    machine(0)
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, revision, **_: f"/{name}/{revision}"
    )
    assert engine_args.translate(vllm_args("org/m", {"revision": "v2"}), {}).options.model == "/org/m/v2"
