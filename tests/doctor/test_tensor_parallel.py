"""The tp that a job gets without --tp, on made-up GPUs and with the sizes of well-known models."""

import pytest

from onward._pool.placement.local import local_gpus
from onward._preflight import hub
from onward._preflight.checks import plan_calls
from onward._preflight.tensor_parallel import with_chosen_tp
from onward._protocol.options import Options
from tests.diagnosis.command import onward
from tests.doctor.machines import CONFIG, GIB, gpu, settings, write_environment, write_model
from tests.http.folders import environment

LLAMA = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 131_072}
MODELS = {
    "7B": (14, {}),
    "8B": (15, LLAMA | {"num_attention_heads": 32, "num_hidden_layers": 32}),
    "32B": (
        61,
        LLAMA | {"num_attention_heads": 64, "num_hidden_layers": 64, "max_position_embeddings": 8192},
    ),
    "70B": (131, LLAMA | {"num_attention_heads": 64, "num_hidden_layers": 80}),
    "26B, vision": (61, {"vision_config": {"num_attention_heads": 16}}),
}


def model_named(name, folder):
    size_gib, config = MODELS[name]
    return write_model(folder / "model", size_gib * GIB, **config)


@pytest.mark.parametrize(
    ("model", "gpus", "gib", "engine", "tp", "reason"),
    [
        ("7B", 8, 80, {}, 1, None),
        ("7B", 8, 24, {}, 1, None),
        ("7B", 8, 24, {"dtype": "float32"}, 2, "do not fit one GPU of 24.0 GiB"),
        ("7B", 8, 24, {"args": ("--gpu-memory-utilization", "0.5")}, 2, "do not fit one GPU"),
        ("8B", 8, 24, {}, 2, "too little for one whole context"),
        ("8B", 8, 24, {"max_model_len": 8192}, 1, None),
        ("8B", 8, 24, {"name": "sglang"}, 1, None),
        ("32B", 8, 80, {}, 2, "too little for a large batch"),
        ("70B", 8, 80, {}, 4, "2 GPUs of 80.0 GiB would leave 10.0 GiB"),
        ("70B", 8, 40, {}, 8, "4 GPUs of 40.0 GiB"),
        ("70B", 3, 80, {}, 2, "do not fit one GPU"),  # the best that there is
        ("70B", 2, 24, {}, 1, None),  # the checks before a start say what it would take
        ("26B, vision", 8, 80, {}, 2, "large batch"),
        ("26B, vision", 8, 80, {"name": "lmdeploy"}, 1, None),  # it is known to hang when split
    ],
)
def test_the_smallest_tp_that_holds_the_weights_and_a_useful_cache(
    machine, tmp_path, model, gpus, gib, engine, tp, reason
):
    machine(*[gpu(total=gib * GIB)] * gpus)
    given = settings(model_named(model, tmp_path), python=write_environment(tmp_path / "env"), **engine)
    chosen, said = with_chosen_tp(given, local_gpus(given.engine))
    assert chosen.engine.tp == tp
    assert reason in said if reason else said is None


def test_a_model_that_is_yet_to_be_downloaded_is_sized_by_the_hub(machine, monkeypatch):
    machine(*[gpu()] * 8)
    monkeypatch.setattr("onward._preflight.tensor_parallel.model_config", lambda name: CONFIG)
    monkeypatch.setattr(hub, "_download_bytes", lambda name: 100 * GIB)
    given = settings("org/model")
    assert with_chosen_tp(given, local_gpus(given.engine))[0].engine.tp == 2


@pytest.mark.parametrize(
    ("flags", "tp", "replicas"),
    [
        ({}, 4, 2),
        ({"replicas": 4}, 2, 4),
        ({"tp": 1}, 1, 8),
        ({"tp": 8}, 8, 1),
        ({"engine_arg": "--quantization=fp8"}, 1, 8),
    ],
)
def test_the_other_gpus_become_replicas_and_the_users_word_wins(machine, tmp_path, flags, tp, replicas):
    machine(*[gpu()] * 8)
    python, model = environment(tmp_path / "env", {"vllm/__init__.py": ""}), model_named("70B", tmp_path)
    plan = plan_calls(
        Options(model=model, job=tmp_path / "job", engine="vllm", engine_python=python, **flags)
    )
    assert (plan.settings.engine.tp, plan.placement.replicas) == (tp, replicas)
    said = [
        note for note in plan.notes if note.startswith(f"Chose --tp {tp}:") and f"{replicas} such" in note
    ]
    assert len(said) == len(plan.notes) == ("tp" not in flags and tp > 1)


def test_the_doctor_judges_the_tp_that_the_job_would_get(machine, tmp_path):
    machine(*[gpu()] * 8)
    python, model = environment(tmp_path / "env", {"vllm/__init__.py": ""}), model_named("70B", tmp_path)
    done = onward("doctor", "--model", model, "--engine=vllm", "--engine-python", python)
    assert b"Chose --tp 4" in done.stdout and b"The weights take 32.8 GiB of each" in done.stdout
