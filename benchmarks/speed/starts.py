"""The rows of the table that are about waiting: for a restart, and for a command."""

import dataclasses
import json
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

import onward
from benchmarks.speed import workloads
from benchmarks.speed.comparisons import EMBEDDED
from benchmarks.speed.contest import Line, spread, verdict
from benchmarks.speed.sides import Model, Onward, running, seconds_for
from tests.embedded.models import GPT2, located
from tests.engines.installs import VLLM_ARGS, VLLM_ENV, installed

_PATIENCE_S = 300
_POLL_INTERVAL_S = 0.02
_WARM_S = 10.0  # at work before the kill
_COMMAND_TARGET_S = 0.3
_COMMAND_ROUNDS = 5  # for each round of the others


def _write(rows, folder):
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _when(condition):
    deadline = time.monotonic() + _PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Nothing happened in {_PATIENCE_S} s.")
        time.sleep(_POLL_INTERVAL_S)
    return time.monotonic()


def _cold_and_warm_s(side, model, folder, harm):
    """Each row is one token, so the next row in the journal is the next token."""
    side = dataclasses.replace(side, flags=(*side.flags, "--max-tokens=1", "--concurrency=4"))
    job, rows = folder / "out.jsonl.job", _write(workloads.short_prompts(20_000), folder)

    def finished():
        return sum(path.read_bytes().count(b'"length"') for path in job.glob("journal/*.log"))

    with running(side.argv(model, rows, folder), folder, side.variables) as run:
        began = _when(lambda: len(psutil.Process(run.pid).children(recursive=True)) > 1)
        cold_s = _when(finished) - began
        time.sleep(_WARM_S)
        os.kill(onward.Job(job).status()["replicas"][0]["rank_pids"][-1], harm)
        harmed = time.monotonic()
        _when(lambda: list(job.glob("incidents/*")))
        before = finished()
        warm_s = _when(lambda: finished() > before) - harmed
        run.terminate()
        run.wait(_PATIENCE_S)
    return cold_s, warm_s


def _restarts(bench, work, side, harm, target):
    pairs = []
    for _ in range(bench.rounds):
        with tempfile.TemporaryDirectory() as folder:
            pairs.append(_cold_and_warm_s(side, bench.model, Path(folder), harm))
    ratios = [cold_s / warm_s for cold_s, warm_s in pairs]
    cold, warm = (f"{spread(times, '.2f')} s" for times in zip(*pairs, strict=True))
    outcome = verdict(target, statistics.median(ratios) >= target)
    return Line(work, "Its own cold start", cold, warm, spread(ratios, ".2f"), "", outcome)


def restart(bench):
    yield _restarts(bench, "From a kill to the next token, embedded", EMBEDDED, signal.SIGKILL, target=3)


def vllm_restart(bench):
    flags = (
        "--engine=vllm",
        f"--engine-python={installed('vllm')}",
        "--tp=2",
        "--raw",
        "--max-model-len=1024",
    )
    side = Onward((*flags, *(f"--engine-arg={flag}" for flag in VLLM_ARGS)), VLLM_ENV)
    # The default model's heads cannot be split in two.
    gpt2 = Model(str(located(GPT2)), bench.model.dtype)
    bench = dataclasses.replace(bench, model=gpt2)
    for fault, harm in (("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP)):
        yield _restarts(bench, f"From a {fault} rank to the next row, vLLM at `--tp 2`", side, harm, target=4)


def commands(bench):
    with tempfile.TemporaryDirectory() as name:
        folder, program = Path(name), Path(sys.executable).with_name("onward")
        Onward(("--engine=sim",)).run(Model("any", ""), _write(workloads.short_prompts(1000), folder), folder)
        for words in (["--help"], ["status", folder / "out.jsonl.job"]):
            argvs = ([sys.executable, "-c", "pass"], [program, *words])
            rounds = range(_COMMAND_ROUNDS * bench.rounds)
            pairs = [[seconds_for(argv, folder, {}) for argv in argvs] for _ in rounds]
            extra = [own_s - bare_s for bare_s, own_s in pairs]
            bare, own = (f"{spread(times, '.3f')} s" for times in zip(*pairs, strict=True))
            outcome = verdict(f"+{_COMMAND_TARGET_S} s", statistics.median(extra) <= _COMMAND_TARGET_S)
            more = f"+{statistics.median(extra):.2f} s"
            yield Line(f"`onward {words[0]}`", "`python -c pass`", bare, own, more, "", outcome)
