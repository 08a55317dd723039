"""Real vLLM, where it goes beyond the conformance suite."""

import os
import signal

import psutil
import pytest
from PIL import Image
from transformers import AutoTokenizer

from onward._frontends.session import Session
from onward._protocol import requests
from onward._protocol.options import Options
from onward._protocol.requests import Request, Sampling
from tests.embedded.models import GPT2, SMOLVLM, located
from tests.engines.installs import VLLM_ARGS, VLLM_ENV, installed, loopback_only
from tests.job.harness import wait_until

pytestmark = pytest.mark.timeout(1200)

START_S = 600  # two ranks on two busy cores


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    for name, value in VLLM_ENV.items():
        monkeypatch.setenv(name, value)
    with loopback_only():
        yield


def test_a_frozen_rank_is_named_and_every_row_finishes(work):
    work.env |= VLLM_ENV
    work.write(48)
    flags = [f"--engine-python={installed('vllm')}", *(f"--engine-arg={flag}" for flag in VLLM_ARGS)]
    job = work.start(f"--model={GPT2}", "--tp=2", "--max-tokens=16", "--concurrency=8", *flags)
    wait_until(lambda: "is ready" in work.stderr() or job.poll() is not None, START_S)
    work.wait_until_serving(ok=8)
    before = work.status()
    assert before["rows"]["pending"] > 0
    ranks = [psutil.Process(pid) for pid in before["replicas"][0]["rank_pids"]]
    assert [rank.cmdline()[0].strip() for rank in ranks] == ["VLLM::Worker_TP0", "VLLM::Worker_TP1"]
    assert all("ONWARD_REPLICA" in rank.environ() for rank in ranks)  # by which a resume finds orphans

    os.kill(ranks[1].pid, signal.SIGSTOP)
    wait_until(lambda: work.status()["incidents"], 60)  # vLLM itself would wait 300 s
    assert job.wait(START_S) == 0, work.stderr()

    (incident,) = work.status()["incidents"]
    assert (incident["kind"], incident["cause"], incident["rank"]) == ("stall", "rank-stall", 1)
    assert incident["rows"] == []
    assert [record["onward"]["status"] for record in work.output()] == ["ok"] * 48
    assert not any(rank.is_running() for rank in ranks)
    assert "Engine: vllm" in work.stderr()
    assert "Starting warm" in (work.job / "logs/r0.log").read_text() and "starts cold" not in work.stderr()


def test_images_work_in_a_chat_in_a_raw_prompt_and_among_token_ids(tmp_path):
    question = "What colour is this image?"
    turns = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    text = f"<|im_start|>User:<image>{question}<end_of_utterance>\nAssistant:"
    ids = tuple(AutoTokenizer.from_pretrained(located(SMOLVLM)).encode(text, add_special_tokens=False))
    asked = []
    for colour in ("red", "blue"):
        Image.new("RGB", (64, 64), colour).save(path := tmp_path / f"{colour}.png")
        shared = {"row": 0, "sampling": Sampling(max_tokens=8), "images": (requests.Image(str(path)),)}
        asked += [
            Request(**shared, **form) for form in ({"messages": turns}, {"prompt": text}, {"prompt_ids": ids})
        ]
    one_tile = '--mm-processor-kwargs={"do_image_splitting": false}'
    args = [*VLLM_ARGS, one_tile, '--limit-mm-per-prompt={"image": 1}', "--skip-mm-profiling"]
    options = {"engine_python": installed("vllm"), "engine_arg": args, "max_model_len": 2048}
    session = Session(Options(model=SMOLVLM, job=tmp_path / "calls.job", **options), print)
    try:
        outcomes = session.answer(asked)
    finally:
        session.close(finished=True)
    assert [outcome.error for outcome in outcomes] == [None] * 6
    assert len({outcome.prompt_tokens for outcome in outcomes}) == 1
    for outcome, colour in zip(outcomes, ["red"] * 3 + ["blue"] * 3, strict=True):
        assert colour in outcome.response.lower()
