"""The row of the table that sets a job with a fault every few minutes beside the same job undisturbed."""

import dataclasses
import itertools
import json
import os
import signal
import sys
import time

import psutil

from benchmarks.speed import workloads
from benchmarks.speed.contest import compared
from benchmarks.speed.gpu_rates import OnCard, standin_flags
from benchmarks.speed.sides import Onward, Run, seconds_for

_ANSWER_TOKENS = 4000
_FIRST_FAULT_S, _FAULT_INTERVAL_S = 150, 260  # a little more often than the target asks
_ROWS_PER_INTERVAL = 768  # the card does about this many in that time
_LOOK_INTERVAL_S = 0.1


@dataclasses.dataclass(frozen=True)
class _Attacked(Onward):
    """Its time runs from when the engine is first ready to the command's end."""

    faults: int = 0

    def run(self, model, rows, folder):
        harms, ready_at, looked_at = itertools.cycle((signal.SIGSTOP, signal.SIGKILL)), [], [0.0]
        due_s = [_FIRST_FAULT_S + number * _FAULT_INTERVAL_S for number in range(self.faults)]

        def watch(pid):
            if (now := time.monotonic()) - looked_at[0] < _LOOK_INTERVAL_S:
                return
            looked_at[0] = now
            if not ready_at:
                ready_at.extend([now] * ("is ready" in (folder / "log").read_text()))
            elif due_s and now - ready_at[0] >= due_s[0]:
                del due_s[0]
                (core,) = (p for p in psutil.Process(pid).children(recursive=True) if "EngineCor" in p.name())
                os.kill(core.pid, next(harms))

        whole_s = seconds_for(self.argv(model, rows, folder), folder, self.variables, watch)
        steady_s = time.monotonic() - ready_at[0]
        print(*(folder / "log").read_text().splitlines()[-5:-2], sep="\n", file=sys.stderr)
        if (found := len(list(folder.glob("out.jsonl.job/incidents/*")))) != self.faults:
            sys.exit(f"{(folder / 'log').read_text()}\nThere were {found} incidents, not {self.faults}.")
        records = list(map(json.loads, (folder / "out.jsonl").read_bytes().splitlines()))
        tokens = [record["onward"]["completion_tokens"] for record in records]
        return Run(steady_s, whole_s, tokens, [[record["response"]] for record in records])


def gpu_faults(bench):
    faults = bench.scaled(1)
    rows = [{"prompt": row["prompt"]} for row in workloads.unique_prompts(faults * _ROWS_PER_INTERVAL)]
    flags = (*standin_flags(), "--raw", f"--max-tokens={_ANSWER_TOKENS}")
    calm = OnCard(_Attacked(flags, name="The same job, undisturbed"), {})
    runs = bench.race(rows, [OnCard(_Attacked(flags, faults=faults), {})], [[calm]], exact=True)
    work = f"{len(rows):,} answers of {_ANSWER_TOKENS:,} tokens, and a fault for each {_ROWS_PER_INTERVAL}"
    yield compared(work, runs, calm.name, target=0.92, amount=len(rows) * _ANSWER_TOKENS, unit="tokens")
