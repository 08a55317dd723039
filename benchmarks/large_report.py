"""The size, time and memory of `onward report` on a made-up job: two days of 64 replicas.

python benchmarks/large_report.py --rows 10000000
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from msgspec import Raw

from onward._journal import entries
from onward._journal.folder import JobFolder
from onward._journal.history import History
from onward._journal.writer import Writer
from onward._protocol.incidents import Incident, Kind
from onward._protocol.results import Choice, ErrorCode, FinishedRow, Outcome
from onward._protocol.settings import EngineSettings, Settings, Task
from onward._protocol.status import JobState, ReplicaState, Times

STEPS, STEP_S, REPLICAS = 86_400, 2.0, 64
STEPS_BETWEEN_STALLS = 600


def write_job(folder: JobFolder, rows: int) -> None:
    chance, began_at = random.Random(0), time.time()
    outcomes = [outcome(chance) for _ in range(5003)]
    fields = Raw(b'{"prompt":"Describe the picture in one sentence.","image":"photos/0001.jpg"}')
    folder.journal.mkdir(parents=True)
    writer = Writer(History(folder), Settings(task=Task(model="made-up"), engine=EngineSettings(name="sim")))

    def shift(at: float, replica: int, state: ReplicaState) -> entries.Shifted:
        return entries.Shifted(at, f"r{replica}", f"node{replica // 8}", state, idle=False)

    writer.append(entries.Counted(rows), *(shift(began_at, n, ReplicaState.SERVING) for n in range(REPLICAS)))
    for step in range(1, STEPS + 1):
        at, first, last = began_at + step * STEP_S, rows * (step - 1) // STEPS, rows * step // STEPS
        writer.append(
            *(FinishedRow(row, row, fields, outcomes[row % len(outcomes)], 1) for row in range(first, last)),
            entries.Tallied(at, Times(useful_s=step * STEP_S), last, 25 * last),
        )
        if step % STEPS_BETWEEN_STALLS == 1:
            replica = chance.randrange(REPLICAS)
            writer.append(
                entries.Happened(stall(folder, 1 + step // STEPS_BETWEEN_STALLS, at, replica)),
                shift(at, replica, ReplicaState.RESTARTING),
                shift(at + 90, replica, ReplicaState.SERVING),
            )
    writer.append(entries.Ended(at, JobState.COMPLETE))
    writer.close()


def outcome(chance: random.Random) -> Outcome:
    if chance.random() < 0.002:
        return Outcome.failed(chance.choice(list(ErrorCode)), "made up")
    tokens = min(64, int(chance.lognormvariate(3, 0.6)))
    text = " ".join(chance.choices(["a", "red", "bus", "on", "the", "road"], k=tokens))
    choice = Choice(text, "length" if tokens == 64 else "stop")
    return Outcome(choices=(choice,), prompt_tokens=chance.randint(300, 900), completion_tokens=tokens)


def stall(folder: JobFolder, number: int, at: float, replica: int) -> Incident:
    evidence = f"incidents/{number:04d}"
    folder.write_evidence(
        evidence, {"stacks.txt": "  frame (file.py:1)\n" * 500, "log-tail.txt": "log\n" * 500}
    )
    return Incident(
        number=number,
        at=at,
        kind=Kind.STALL,
        replica=f"r{replica}",
        rank=1,
        cause="rank-stall",
        summary="no progress for 30 s",
        silent_s=30,
        evidence=evidence,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument(
        "--job", type=Path, help="make the job here and stop, or measure the one that is here"
    )
    args = parser.parse_args()
    if args.job and not args.job.exists():
        write_job(JobFolder(args.job), args.rows)
        return
    with tempfile.TemporaryDirectory() as scratch:
        job = args.job or Path(scratch, "large.job")
        if not args.job:  # in another process, since a child's peak memory starts from its parent's
            subprocess.run([sys.executable, __file__, f"--rows={args.rows}", f"--job={job}"], check=True)
        began = time.monotonic()
        report = subprocess.Popen([sys.executable, "-m", "onward", "report", job])
        _, status, usage = os.wait4(report.pid, 0)
        assert status == 0
        print(
            f"journal {JobFolder(job).segment(1).stat().st_size / 1e9:.1f} GB, "
            f"page {(job / 'report.html').stat().st_size / 1e6:.2f} MB, {time.monotonic() - began:.0f} s "
            f"({usage.ru_utime + usage.ru_stime:.0f} s of CPU), peak {usage.ru_maxrss >> 10} MiB"
        )


if __name__ == "__main__":
    main()
