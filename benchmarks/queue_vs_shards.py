"""Eight simulated engines on long-tailed rows: Onward's one queue, beside a fixed shard for each.

The best possible time keeps every slot full from the moment its engine is ready. A step's length is measured
first, on rows that need no scheduling. Exits with 1 if a target is missed where lengths are known.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

from onward._drill.subject import Subject
from onward._journal import entries
from onward._protocol.status import ReplicaState

REPLICAS, CONCURRENCY, LONGEST = 8, 8, 2048
SLOTS = REPLICAS * CONCURRENCY
FLAGS = ["--model=any", "--engine=sim", "--engine-arg=--token-s=0.005", f"--concurrency={CONCURRENCY}"]


def run(folder, shards, *, known):
    """Run each shard's job at once, and return the entries of all their journals."""
    jobs = []
    for shard in shards:
        path = Path(tempfile.mkdtemp(dir=folder)) / "rows.jsonl"
        with path.open("w") as file:
            for row, tokens in enumerate(shard):  # the simulator echoes the prompt after a word of its own
                params = {"max_tokens": tokens if known else LONGEST}
                print(json.dumps({"prompt": f"{row}{' a' * (tokens - 2)}", "params": params}), file=file)
        jobs.append(Subject(path, path.with_name("out.jsonl"), FLAGS))
    for job in jobs:
        job.start(f"--replicas={REPLICAS // len(jobs)}")
    assert [job.wait_for_exit() for job in jobs] == [0] * len(jobs)
    return [list(map(entries.from_line, job.folder.segment(1).read_bytes().splitlines(True))) for job in jobs]


def of_kind(journal, kind):
    return [entry for entry in journal if isinstance(entry, kind)]


def tokens_per_s(tallies):
    return (tallies[-1].generated - tallies[0].generated) / (tallies[-1].at - tallies[0].at)


def ready_times(journal):
    serving = [shift for shift in of_kind(journal, entries.Shifted) if shift.state is ReplicaState.SERVING]
    return list({shift.replica: shift.at for shift in reversed(serving)}.values())


def while_rows_wait(journal, rows):
    ready_at = max(ready_times(journal))
    return [t for t in of_kind(journal, entries.Tallied) if t.at > ready_at and t.finished < rows - SLOTS]


def times_best(journals, tokens, full_rate):
    began = min(journal[0].at for journal in journals)
    ready = [at for journal in journals for at in ready_times(journal)]
    best_end = sum(ready) / len(ready) + tokens / full_rate
    last_rows = (of_kind(journal, entries.Tallied)[-1].at for journal in journals)
    return (max(last_rows) - began) / (best_end - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2400)
    count, chance = parser.parse_args().rows, random.Random(0)
    lengths = [min(LONGEST, 2 + int(chance.lognormvariate(5.3, 1.0))) for _ in range(count)]
    shards = [lengths[part::REPLICAS] for part in range(REPLICAS)]
    met = True
    with tempfile.TemporaryDirectory() as folder:
        (steady,) = run(folder, [[LONGEST] * 2 * SLOTS], known=True)
        full_rate = tokens_per_s([t for t in while_rows_wait(steady, 2 * SLOTS + 1) if not t.finished])
        print(
            f"{'Lengths':10} {'Slots busy':>11} {'One queue':>10} {'Fixed shards':>13}  (over the best time)"
        )
        for known in (True, False):
            queue, fixed = run(folder, [lengths], known=known), run(folder, shards, known=known)
            busy = tokens_per_s(while_rows_wait(queue[0], count)) / full_rate
            ratios = [times_best(journals, sum(lengths), full_rate) for journals in (queue, fixed)]
            print(f"{'known' if known else 'unknown':10} {busy:11.1%} {ratios[0]:10.3f} {ratios[1]:13.3f}")
            met &= not known or (busy >= 0.99 and ratios[0] <= 1.03)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
