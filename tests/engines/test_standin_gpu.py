"""Real vLLM over the benchmarks' stand-in GPU, which counts what it is given. Nothing here is timed."""

import json
from pathlib import Path

import pytest

from tests.embedded.models import SMOLLM, located
from tests.engines.installs import installed, loopback_only

pytestmark = pytest.mark.timeout(600)

STANDIN = Path(__file__).parents[2] / "benchmarks/speed/standin"
ARGS = ["--distributed-executor-backend=standin_gpu.StandinGpu", "--block-size=16"]


def counted(work, *args, **card):
    report = work.path / "card.json"
    work.env |= {"PYTHONPATH": str(STANDIN), "STANDIN_GPU": json.dumps(card | {"report": str(report)})}
    flags = [f"--engine-python={installed('vllm')}", *(f"--engine-arg={arg}" for arg in (*ARGS, *args))]
    with loopback_only():
        work.run(f"--model={located(SMOLLM)}", "--raw", *flags)
    assert work.status()["incidents"] == []
    return json.loads(report.read_text())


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
