"""Real vLLM over the benchmarks' stand-in GPU, which counts what it is given. Nothing here is timed."""

import json
import os
import signal
from pathlib import Path

import pytest

from onward._journal import entries
from tests.embedded.models import SMOLLM, located
from tests.engines.installs import installed, loopback_only
from tests.job.harness import wait_until

pytestmark = pytest.mark.timeout(600)

STANDIN = Path(__file__).parents[2] / "benchmarks/speed/standin"
ARGS = ["--distributed-executor-backend=standin_gpu.StandinGpu", "--block-size=16"]


def on_card(work, *args, **card):
    """Return the flags."""
    report = work.path / "card.json"
    work.env |= {"PYTHONPATH": str(STANDIN), "STANDIN_GPU": json.dumps(card | {"report": str(report)})}
    flags = [f"--engine-python={installed('vllm')}", *(f"--engine-arg={arg}" for arg in (*ARGS, *args))]
    return [f"--model={located(SMOLLM)}", "--raw", *flags]


def counted(work, *args, **card):
    with loopback_only():
        work.run(*on_card(work, *args, **card))
    assert work.status()["incidents"] == []
    return json.loads((work.path / "card.json").read_text())


@pytest.mark.parametrize(
    ("args", "card", "sequences"),
    [((), {}, 256), ((), {"sequences": 700}, 700), (("--max-num-seqs=400",), {}, 400)],
)
def test_the_batch_fills_up_to_the_offline_classes_limit_or_the_users(work, args, card, sequences):
    work.write(900)
    totals = counted(work, *args, step_ms=30, **card)
    assert (totals["most_sequences"], totals["step_tokens"]) == (sequences, 4096)  # a server's are 128, 2048


def test_a_context_is_computed_once_for_all_its_continuations(work):
    endings = [" A", " B", " C", " D"]
    work.write(
        [{"prompt": f"{row} " + "word " * 400 + "Answer:", "continuations": endings} for row in range(20)]
    )
    assert 20 * 400 < counted(work)["prefilled"] < 20 * 450


def generated(work):
    """By each run's last tally, whether or not the tokens were kept."""
    segments = [map(entries.from_line, path.open("rb")) for path in work.job.glob("journal/*.log")]
    tallies = (
        [each.generated for each in segment if isinstance(each, entries.Tallied)] for segment in segments
    )
    return sum(max(counts, default=0) for counts in tallies)


@pytest.mark.parametrize(
    ("victim", "card"),
    [("engine", {"sequences": 8}), ("engine", {"cache_tokens": 48_000}), ("job", {})],
    ids=["a full batch", "a full cache", "the whole job"],
)
def test_a_kill_three_quarters_through_long_answers_costs_few_tokens(work, victim, card):
    rows, tokens = 12, 7000
    work.write(rows)
    flags = [*on_card(work, step_ms=3, **card), f"--max-tokens={tokens}"]
    with loopback_only():
        job = work.start(*flags)
        work.wait_until_serving(ok=0)
        wait_until(lambda: generated(work) > 0.75 * tokens * card.get("sequences", rows))
        os.kill(job.pid if victim == "job" else work.status()["replicas"][0]["pids"][-1], signal.SIGKILL)
        assert job.wait(300) == (-signal.SIGKILL if victim == "job" else 0), work.stderr()
        work.run(*flags)
        disturbed, spent = work.output(), generated(work)
        print(f"{spent / (rows * tokens) - 1:.1%} more tokens")
        assert spent <= 1.15 * rows * tokens
        sizes = [
            sum(path.stat().st_size for path in work.path.glob(name)) for name in ("*/[jp]*/*", "out.jsonl")
        ]
        assert sizes[0] <= 2 * sizes[1]
        work.run(*on_card(work, step_ms=0), f"--max-tokens={tokens}", "--fresh")
    assert [record["response"] for record in disturbed] == [record["response"] for record in work.output()]
    assert {record["onward"]["completion_tokens"] for record in disturbed} == {tokens}
