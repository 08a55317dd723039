"""A resume of a large job takes unchanged input on trust, and nothing else."""

import json

import pytest

import onward
from onward._data.inputs.prepare import Preparer


@pytest.mark.parametrize("suffix", ["jsonl", "txt"])
def test_only_an_unchanged_input_is_not_compared_again(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("onward._job.job._TRUSTED_FROM_ROWS", 10)
    path, prompts = tmp_path / f"rows.{suffix}", [f"say {row}" for row in range(1200)]
    prepared, prepare = set(), Preparer.prepare
    monkeypatch.setattr(Preparer, "prepare", lambda *call: prepared.add(call[1]) or prepare(*call))

    def save():
        path.write_text(
            "\n".join(text if suffix == "txt" else json.dumps({"prompt": text}) for text in prompts)
        )

    def responses(**flags):
        prepared.clear()
        return [
            row.response for row in onward.run(path, model="m", engine="sim", job=tmp_path / "job", **flags)
        ]

    prompts[1100] = "say far too much"
    save()
    assert responses(max_model_len=3)[1099:1102] == ["Sim: say 1099", None, "Sim: say 1101"]
    assert responses(retry_failed=True) == [f"Sim: {prompt}" for prompt in prompts]
    assert {row for row in prepared if row >= 1000} == {1100}  # the first thousand are always surveyed

    prompts[1150] = "sag 1150"
    save()
    assert responses() == [f"Sim: {prompt}" for prompt in prompts]
