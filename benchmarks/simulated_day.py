"""A simulated day of 64 replicas that each fault once an hour. Run as `python -m benchmarks.simulated_day`.

The engines and the clock are simulated; the scheduling, blame, benching and journal are the real code.
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path

from tests.pool.simulation import Machine, World

REPLICAS, CONCURRENCY, RESTART_S = 64, 16, 60
NOTICED_AFTER_S = (1, 3, 31)  # a dead rank, a stopped one and a hang, as measured in the fault campaign
TARGET = 0.97


class Day(World):
    kept_s = 0

    def finished(self, rows):
        self.kept_s += sum(row.outcome.completion_tokens for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=int, default=24)
    hours, chance = parser.parse_args().hours, random.Random(0)
    span_s = 3600 * hours
    lengths = [min(120, 1 + int(chance.lognormvariate(2.5, 1.0))) for _ in range(100_003)]
    machines = [
        Machine(
            host=f"node{replica // 8}",
            start_s=RESTART_S,
            faults=sorted((chance.randrange(span_s), chance.choice(NOTICED_AFTER_S)) for _ in range(hours)),
        )
        for replica in range(REPLICAS)
    ]
    with tempfile.TemporaryDirectory() as folder:
        day = Day(
            Path(folder),
            machines,
            10**9,
            concurrency=CONCURRENCY,
            length_of=lambda row: lengths[row % len(lengths)],
        )
        day.run(until=lambda world: world.now >= span_s)
    times, rows = day.ledger.times(), day.history.index.counts(len(day.history.index))
    slots = day.kept_s / (REPLICAS * CONCURRENCY * span_s)
    print(f"{len(day.history.incidents):,} faults; {rows.ok:,} rows ok, {rows.error} blamed")
    print(f"Benched: {sum('is benched' in notice for notice in day.notices)}")
    print(f"Useful, by the ledger: {times.useful_s / span_s:.2%} ({times})")
    print(f"Useful, as the share of all slots spent on answers that were kept: {slots:.2%}")
    return 0 if times.useful_s / span_s >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
