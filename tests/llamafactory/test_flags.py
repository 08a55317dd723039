import shlex

import pytest

from onward._frontends.llamafactory.flags import Flags, parse_flags
from onward._protocol.errors import UsageError


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m a --dataset x,y d", {"adapter_name_or_path": "a", "dataset": "x,y", "dataset_dir": "d"}),
        ("--model-name-or-path=m --top_k -1 --top_p 1", {"top_k": -1, "top_p": 1.0}),
        (
            "m --noenable_thinking --skip_special_tokens false",
            {"enable_thinking": False, "skip_special_tokens": False},
        ),
        ("m --fresh --max_samples 1e3 --seed None", {"options": {"fresh": True}, "max_samples": 1000}),
        ("""m --vllm_config '{"a": false, "b": {"c": 1}}'""", {"vllm_config": {"a": False, "b": {"c": 1}}}),
        (
            """m --vllm_config "{a: false, 'b': True, c: half}" """,
            {"vllm_config": {"a": False, "b": True, "c": "half"}},
        ),
        ("m --default_system ''", {"default_system": ""}),
        (
            "m --engine-arg --plain --engine-arg=--threads=2",
            {"options": {"engine_arg": ["--plain", "--threads=2"]}},
        ),
        (
            "m --replicas 2 --noprobes --ray auto",
            {"options": {"replicas": 2, "probes": False, "ray": "auto"}},
        ),
    ],
)
def test_flags_are_read_as_their_writer_meant_them(line, expected):
    assert parse_flags(shlex.split(line)) == Flags("m", **expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--dataset x", "needs --model_name_or_path"),
        ("m --max_sample 3", "Did you mean --max_samples?"),
        ("m --cutoff_len many", "--cutoff_len must be a whole number"),
        ("m --batch_size 0", "--batch_size must be 1 or more"),
        ("m --vllm_config {", "--vllm_config must be a JSON object"),
        ("m --template --top_k 1", "--template needs a value"),
    ],
)
def test_wrong_flags_are_explained(line, message):
    with pytest.raises(UsageError, match=message):
        parse_flags(line.split())
