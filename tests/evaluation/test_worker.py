"""The real worker's process and its watchdog, with verbs of the test's own."""

import contextlib
import shutil
import sys
from pathlib import Path

import psutil
import pytest

from onward._frontends.evaluation import worker
from onward._frontends.evaluation.opencompass import OpenCompass, Order, Reply
from tests.job.harness import wait_until

VERBS = """
import os, signal, sys, time
state = {}
def remember(): state["kept"] = 7
def recall(): return state["kept"]
def fail(): raise KeyError("gold")
def crash(): os.kill(os.getpid(), signal.SIGSEGV)
def ask_the_user(): return input()
def kill_worker(): os.kill(os.getppid(), signal.SIGKILL); time.sleep(60)
def wait(depth): wait(depth - 1) if depth else time.sleep(60)  # a deep stack takes a while to write
def hang(pid_file): open(pid_file, "w").write(str(os.getpid())); wait(80)
def crawl():
    for step in range(25):
        time.sleep(0.1)
        print(f"\\r{step}", end="", file=sys.stderr)
    return "done"
"""


@pytest.fixture
def ask(tmp_path):
    shutil.copytree(Path(worker.__file__).parent, tmp_path / "worker")
    (tmp_path / "worker" / "verbs.py").write_text(VERBS)
    opencompass = OpenCompass(sys.executable, tmp_path, tmp_path / "log", 60, tmp_path / "worker")

    def ask(*verbs, fork=True, quiet_limit_s=60, **arguments):
        opencompass.quiet_limit_s = quiet_limit_s
        orders = [Order(f"verbs.{verb}", arguments, tmp_path / verb if fork else None) for verb in verbs]
        return [reply for _, reply in sorted(opencompass.ask_all(orders))]

    with contextlib.closing(opencompass):
        opencompass.set_up(Order("verbs.remember", {}))
        yield ask


def test_a_forks_fault_is_its_own(ask):
    failed, crashed, asked, fine = ask("fail", "crash", "ask_the_user", "recall")
    assert (failed, fine) == (Reply(error="KeyError: 'gold'"), Reply(7))
    assert "signal 11" in crashed.error
    assert "EOFError" in asked.error


@pytest.mark.parametrize("fork", [True, False])
def test_a_hang_is_ended_and_leaves_its_whole_stack(ask, tmp_path, fork):
    (hung,) = ask("hang", fork=fork, quiet_limit_s=1.5, pid_file=str(tmp_path / "pid"))
    assert "no sign of life" in hung.error
    assert " in hang" in (tmp_path / ("hang" if fork else "log")).read_text()
    wait_until(lambda: not psutil.pid_exists(int((tmp_path / "pid").read_text())))
    assert ask("recall") == [Reply(7)]


def test_a_moving_progress_bar_is_not_a_hang(ask):
    assert ask("crawl", quiet_limit_s=1.5) == [Reply("done")]


def test_a_killed_worker_is_replaced_and_set_up_again(ask):
    assert "was killed" in ask("kill_worker")[0].error
    assert ask("recall") == [Reply(7)]
