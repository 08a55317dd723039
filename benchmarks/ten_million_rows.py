"""The coordinator at full size, against an engine that answers at once. Exits with 1 if a target is missed.

The large job is killed at nine tenths and resumed, then killed again, shuffled and resumed.
It needs about 5 GB in the temporary folder.
"""

import argparse
import random
import resource
import subprocess
import sys
import tempfile
import time
from array import array
from pathlib import Path

from onward._drill.subject import Subject
from onward._protocol.interpreter import python_running
from onward._protocol.status import JobState, ReplicaState


def write_rows(path, ids):
    with path.open("w") as file:
        file.writelines(f'{{"id": {id}, "prompt": "say {id}"}}\n' for id in ids)


def job_of(folder, rows):
    write_rows(path := folder / f"{rows}.jsonl", range(rows))
    return Subject(path, folder / f"{rows}.out.jsonl", ["--model=any", "--engine=sim"])


def timed(work):
    began = time.monotonic()
    work()
    return time.monotonic() - began


def finish(job, ids):
    assert job.wait_for_exit() == 0, job.log.read_text()
    with job.output.open("rb") as output:
        for id, line in zip(ids, output, strict=True):
            assert line.startswith(
                b'{"id": %d, "prompt": "say %d","response":"Sim: say %d"' % (id, id, id)
            ), line


def whole_command_s(folder, rows):
    job = job_of(folder, rows)
    took_s = timed(lambda: (job.start(), job.wait_for_exit()))
    finish(job, range(rows))
    return took_s


def measure_large(folder, rows):
    job = job_of(folder, rows)
    job.start()
    job.wait_for(lambda now: now.replicas[0].state is ReplicaState.SERVING)
    first_row_s = timed(lambda: job.wait_for(lambda now: now.rows.ok > 0))
    busy = job.wait_for(lambda now: now.rows.ok >= 0.9 * rows)
    job.process.kill()
    job.process.wait()
    status = [*python_running("onward"), "status", job.folder.path, "--json"]
    status_s = timed(lambda: subprocess.run(status, check=True, stdout=subprocess.DEVNULL))
    resume_s = time_to_next_answer(job)
    job.process.kill()
    job.process.wait()
    random.Random(0).shuffle(ids := array("I", range(rows)))
    write_rows(folder / f"{rows}.jsonl", ids)
    shuffled_s = time_to_next_answer(job)
    counted_s = shuffled_s + timed(
        lambda: job.wait_for(lambda _: job.log.read_text().count("Rows: ") == 2, 900)
    )
    finish(job, ids)
    return busy.rows.ok / busy.time.useful_s, first_row_s, status_s, resume_s, shuffled_s, counted_s


def time_to_next_answer(job):
    def has_answered(now):
        return now.state is JobState.RUNNING and now.rates.tokens_per_s > 0

    (job.folder.path / "status.json").unlink()
    return timed(lambda: (job.start(), job.wait_for(has_answered)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as name:
        small_s, medium_s = (whole_command_s(Path(name), rows // part) for part in (100, 10))
        rate, first_row_s, status_s, resume_s, shuffled_s, counted_s = measure_large(Path(name), rows)
    peak_mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1000
    results = [
        ("Rows a second", rate, rate >= 20_000),
        ("Peak memory of the largest process, MB", peak_mb, peak_mb < 1000),
        ("From the engine being ready to the first answer, s", first_row_s, first_row_s <= 5),
        ("From the resume command to the next answer, s", resume_s, resume_s <= 30),
        ("The same after a shuffle, s", shuffled_s, shuffled_s <= 30),
        ("Status of the killed job, s", status_s, status_s <= 1),
        (
            f"Ten times the rows ({small_s:.1f} s to {medium_s:.1f} s)",
            medium_s / small_s,
            medium_s <= 11 * small_s,
        ),
    ]
    for label, value, met in results:
        print(f"{label:55} {value:10,.2f}  {'ok' if met else 'MISSED'}")
    print(f"Every shuffled row had found its answer after {counted_s:.0f} s.")
    return 0 if all(met for _, _, met in results) else 1


if __name__ == "__main__":
    sys.exit(main())
