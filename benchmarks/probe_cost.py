"""What share of the embedded engine's time do the corruption probes take?

The share is too small to see by turning them off, so many copies of the probe are mixed into a job. The extra
time of one is then set against the interval at which real ones are sent.
"""

import argparse
import statistics
import tempfile
import time

from msgspec.structs import replace

from onward._frontends.session import Session
from onward._protocol.options import Options
from onward._protocol.requests import Request, Sampling
from onward._supervisor.prober import RAW_PROBE
from onward._supervisor.soundness import probe_interval_s

ROWS = COPIES = 64
ROUNDS = 3


def seconds_for(session, requests):
    began = time.perf_counter()
    session.answer(requests)
    return time.perf_counter() - began


def rows(label):
    sampling = Sampling(max_tokens=32, ignore_eos=True)
    return [
        Request(row=0, prompt=f"{label}.{n} Tell me about rivers.", sampling=sampling) for n in range(ROWS)
    ]


def probes(label, count):
    """Each starts differently, since real probes bypass the prefix cache."""
    return [replace(RAW_PROBE, prompt=f"{n}{label} {RAW_PROBE.prompt}") for n in range(count)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as job:
        session = Session(Options(model=model, engine="torch", job=job, probes=False), lambda notice: None)
        session.answer(rows("warm"))
        alone_s = statistics.median(seconds_for(session, probes(f"a{n}", 1)) for n in range(ROUNDS))
        extra_s = statistics.median(
            seconds_for(session, rows(f"b{n}") + probes(n, COPIES)) - seconds_for(session, rows(f"c{n}"))
            for n in range(ROUNDS)
        )
        session.close(finished=True)
    for where, cost_s, others in (
        ("On an idle engine", alone_s, 0),
        ("Among other rows", extra_s / COPIES, ROWS),
    ):
        interval_s = probe_interval_s(alone_s, others)
        share = f"{100 * cost_s / interval_s:.2f}% of the time"
        print(f"{where}: {1000 * cost_s:.0f} ms every {interval_s:.0f} s, or {share}")


if __name__ == "__main__":
    main()
