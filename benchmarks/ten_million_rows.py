"""The coordinator at full size, against an engine that answers at once. Exits with 1 if a target is missed.

The large job is killed at nine tenths and resumed. It needs about 5 GB in the temporary folder.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from onward._drill.subject import Subject
from onward._protocol.interpreter import python_running
from onward._protocol.status import ReplicaState


def job_of(folder, rows):
    path = folder / f"{rows}.jsonl"
    with path.open("w") as file:
        file.writelines(f'{{"id": {row}, "prompt": "say {row}"}}\n' for row in range(rows))
    return Subject(path, folder / f"{rows}.out.jsonl", ["--model=any", "--engine=sim"])


def timed(work):
    began = time.monotonic()
    work()
    return time.monotonic() - began


def finish(job, rows):
    assert job.wait_for_exit() == 0, job.log.read_text()
    with job.output.open("rb") as output:
        assert sum(line.startswith(b'{"id": %d,' % row) for row, line in enumerate(output)) == rows


def whole_command_s(folder, rows):
    job = job_of(folder, rows)
    took_s = timed(lambda: (job.start(), job.wait_for_exit()))
    finish(job, rows)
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
    done = job.status().rows.ok
    resume_s = timed(lambda: (job.start(), job.wait_for(lambda now: now.rows.ok > done)))
    finish(job, rows)
    return busy.rows.ok / busy.time.useful_s, first_row_s, status_s, resume_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as name:
        small_s, medium_s = (whole_command_s(Path(name), rows // part) for part in (100, 10))
        rate, first_row_s, status_s, resume_s = measure_large(Path(name), rows)
    peak_mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1000
    results = [
        ("Rows a second", rate, rate >= 10_000),
        ("Peak memory of the largest process, MB", peak_mb, peak_mb < 1000),
        ("From the engine being ready to the first answer, s", first_row_s, first_row_s <= 5),
        ("From the resume command to the next answer, s", resume_s, resume_s <= 30),
        ("Status of the killed job, s", status_s, status_s <= 1),
        (
            f"Ten times the rows ({small_s:.1f} s to {medium_s:.1f} s)",
            medium_s / small_s,
            medium_s <= 11 * small_s,
        ),
    ]
    for label, value, met in results:
        print(f"{label:55} {value:10,.2f}  {'ok' if met else 'MISSED'}")
    return 0 if all(met for _, _, met in results) else 1


if __name__ == "__main__":
    sys.exit(main())
