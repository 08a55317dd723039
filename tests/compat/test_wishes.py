"""Which engine a script gets, and which of its settings."""

import pytest

from onward._records.errors import UsageError
from onward.compat._private import wishes
from onward.compat.lmdeploy import PytorchEngineConfig, TurbomindEngineConfig
from onward.compat.lmdeploy._wishes import wishes_of as lmdeploy_wishes
from onward.compat.vllm._wishes import wishes_of as vllm_wishes

TURBOMIND = lmdeploy_wishes(
    "m", TurbomindEngineConfig(tp=8, session_len=99, cache_max_entry_count=0.95), None, False
)


@pytest.fixture
def machine(monkeypatch):
    def make(gpus, *installed):
        monkeypatch.setattr(wishes, "visible_gpus", lambda: list(map(str, range(gpus))))
        monkeypatch.setattr(wishes, "sees_gpu", lambda: gpus > 0)
        monkeypatch.setattr(wishes, "find_package", lambda python, name: name in installed)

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
    granted = wishes.grant(TURBOMIND, given)
    assert (granted.options.engine, granted.options.tp, granted.options.engine_arg) == (engine, tp, args)
    assert left_out in granted.notice if left_out else granted.notice is None


def test_keywords_become_the_flags_of_their_own_server(machine):
    machine(1, "vllm", "lmdeploy")
    keywords = {
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "limit_mm_per_prompt": {"image": 2},
        "disable_log_stats": True,  # would blind the watchdog
        "swap_space": 16,
    }
    granted = wishes.grant(vllm_wishes("m", keywords), {"engine_arg": ["--mine"]})
    flags = ["--enforce-eager", "--no-enable-prefix-caching", '--limit-mm-per-prompt={"image": 2}', "--mine"]
    assert granted.options.engine_arg == flags and "swap_space=16" in granted.notice
    granted = wishes.grant(lmdeploy_wishes("m", PytorchEngineConfig(eager_mode=True), None, True), {})
    assert granted.options.engine_arg == ["--trust-remote-code", "--eager-mode", "--backend=pytorch"]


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
        vllm_wishes("m", {"max_num_seqs": 600}),
        lmdeploy_wishes("m", TurbomindEngineConfig(max_batch_size=600), None, False),
    ):
        options = wishes.grant(asked, {"engine": engine}).options
        assert (options.engine_arg, options.concurrency, options.tp) == (args, concurrency, 1)


def test_a_setting_that_changes_answers_is_never_left_out(machine):
    machine(0)
    with pytest.raises(UsageError, match="rope_theta=5 would change the answers"):
        wishes.grant(vllm_wishes("m", {"rope_theta": 5}), {})


def test_a_revision_becomes_the_folder_that_holds_it(machine, monkeypatch):
    machine(0)
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, revision, **_: f"/{name}/{revision}"
    )
    assert wishes.grant(vllm_wishes("org/m", {"revision": "v2"}), {}).options.model == "/org/m/v2"
