import json
import re

import pytest

from onward._drill.subject import Subject, write_rows
from onward._pool.order import arrange
from onward._protocol.errors import OnwardError
from onward._protocol.requests import Request, Sampling


def test_the_drill_breaks_a_job_in_eight_ways_and_loses_nothing(work):
    done = work.onward("drill", "--stall-timeout=4")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"Passed: 8 faults\. Of [\d,]+ rows, 0 lost, 0 doubled; 0 processes left", done.stdout)


def test_the_drills_rows_run_in_their_order(tmp_path):
    write_rows(path := tmp_path / "rows.jsonl")
    rows = map(json.loads, path.read_text().splitlines()[:500])
    requests = [Request(row=0, prompt=row["prompt"], sampling=Sampling(**row["params"])) for row in rows]
    assert arrange(requests) == [[place] for place in range(500)]


def test_the_drill_says_why_a_set_up_cannot_run(work):
    done = work.onward("drill", "--engine=torch", "--model=./no/such/model")
    assert done.returncode == 1 and "no/such/model" in done.stderr


def test_a_job_that_makes_no_progress_has_its_log_quoted(tmp_path, monkeypatch):
    monkeypatch.setattr(Subject, "wait_for", lambda *_: None)
    subject = Subject(tmp_path / "rows.jsonl", tmp_path / "out.jsonl", [])
    subject.log.write_text("its last words\n")
    with pytest.raises(OnwardError, match="its last words"):
        subject.wait_for_a_row()
