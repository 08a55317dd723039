"""Recorded requests as a job: what a rerun reuses, and what it never does."""

import json

import pytest

import onward
from onward._frontends.evaluation import answering
from onward._frontends.evaluation.subjects import Benchmark
from onward._preflight.checks import plan_calls
from onward._protocol.errors import OnwardError
from onward._protocol.options import Options

NO_ENGINE = "--crash-after=0"


@pytest.fixture
def job(tmp_path):
    def run(sets, model="m", script=(), recall=False):
        benchmarks = [Benchmark(0, name, tmp_path / name) for name in sets]
        for each in benchmarks:
            each.scratch.mkdir(exist_ok=True)
            each.answers.unlink(missing_ok=True)
            rows = (
                {"row": row, "prompt_ids": [id], "sampling": {}} for row, id in enumerate(sets[each.name])
            )
            each.requests.write_text("".join(json.dumps(row) + "\n" for row in rows))
        plan = plan_calls(Options(model=model, engine="sim", engine_arg=script, job=tmp_path / "job"))
        run.error = (
            answering.recall(plan, benchmarks) if recall else answering.answer(plan, benchmarks, print)
        )
        return {
            each.name: each.problem or list(map(text_of, each.answers.read_text().splitlines()))
            for each in benchmarks
        }

    return run


def text_of(line):
    outcome = json.loads(line)
    return outcome["error"]["message"] if "error" in outcome else outcome["choices"][0]["text"]


def test_an_answer_follows_its_prompt_wherever_that_moves(job):
    job({"a": [1, 2, 2], "b": [3]})
    assert job({"b": [3, 1], "a": [2]}, script=NO_ENGINE) == {"b": ["Sim: t3", "Sim: t1"], "a": ["Sim: t2"]}
    found = job({"a": [1, 9], "b": [3]}, recall=True)
    assert found["b"] == ["Sim: t3"]
    assert "Not all of its rows" in found["a"]
    assert job({"a": [1, 9]}) == {"a": ["Sim: t1", "Sim: t9"]}


def test_another_models_answers_are_never_used(job):
    job({"a": [1]})
    with pytest.raises(OnwardError, match="no answers of this model"):
        job({"a": [1]}, model="other", recall=True)
    assert "Not all of its rows" in job({"a": [1]}, model="other", script=NO_ENGINE)["a"]
    assert "failed 3 times" in str(job.error)


def test_a_row_that_kills_the_engine_is_named_by_its_benchmark(job):
    fine, killer = job({"a": [1], "b": [2, 666]}, script="--crash-on=t666")["b"]
    assert fine == "Sim: t2"
    assert killer.startswith("b row 1: ")


def test_the_models_adapter_is_used_for_every_request(tmp_path):
    (tmp_path / "requests.jsonl").write_text('{"row": 0, "prompt_ids": [1], "sampling": {}}\n')
    plan = plan_calls(Options(model="m", engine="sim", adapter="tuned", job=tmp_path / "job"))
    answering.answer(plan, [Benchmark(0, "a", tmp_path)], print)
    assert [result.fields["adapter"] for result in onward.Job(tmp_path / "job").results()] == ["tuned"]
