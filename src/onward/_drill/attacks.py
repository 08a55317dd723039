"""The ways in which a drill breaks a job."""

import contextlib
import os
import random
import signal
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import psutil

from onward._drill.saboteur import sitecustomize as saboteur
from onward._drill.subject import Subject
from onward._protocol.incidents import Kind
from onward._protocol.status import ReplicaState
from onward._supervisor import linux

_SUSPENSION_S = 5.0  # well beyond the time in which a stopped rank is noticed


@dataclass(frozen=True)
class Attack:
    name: str
    strike: Callable[[Subject, random.Random], int | None]  # returns the rank that it hit, if it hit one
    expects: Kind | None  # the incident that must follow; None if there must be none
    applies: Callable[[Subject], bool] = lambda subject: True


def _ranks(subject: Subject) -> tuple[int, ...]:
    return subject.status().replicas[0].rank_pids


def _has_ranks(subject: Subject) -> bool:
    return bool(_ranks(subject))


def _has_saboteur(subject: Subject) -> bool:
    """It reaches only Python processes, and its signals would kill any other."""
    return _has_ranks(subject) and all(linux.catches(pid, saboteur.DEADLOCK) for pid in _ranks(subject))


def _has_weights_in_reach(subject: Subject) -> bool:
    settings = subject.folder.read_cover()
    return settings is not None and settings.engine.name in ("torch", "sim") and _has_saboteur(subject)


def _signal_rank(number: int, subject: Subject, chance: random.Random) -> int:
    rank, pid = chance.choice(list(enumerate(_ranks(subject))))
    os.kill(pid, number)
    return rank


def _spoil_weights(number: int, subject: Subject, chance: random.Random) -> None:
    os.kill(_ranks(subject)[0], number)


def _kill_twice(subject: Subject, chance: random.Random) -> int:
    old = _ranks(subject)
    rank = _signal_rank(signal.SIGKILL, subject, chance)
    starting = subject.wait_for(lambda now: now.replicas[0].rank_pids not in ((), old))
    if starting and starting.replicas[0].state is not ReplicaState.SERVING:
        os.kill(starting.replicas[0].rank_pids[-1], signal.SIGKILL)
        subject.wait_for(lambda now: now.replicas[0].rank_pids != starting.replicas[0].rank_pids)
    return rank


def _kill_supervisor(subject: Subject, chance: random.Random) -> None:
    psutil.Process(subject.process.pid).children()[0].kill()


def _signal_all(processes: Iterable[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):  # it may have followed one that was signalled before
            process.send_signal(number)


def _suspend(subject: Subject, chance: random.Random) -> None:
    family = subject.family()
    _signal_all(family, signal.SIGSTOP)
    time.sleep(_SUSPENSION_S)
    _signal_all(reversed(family), signal.SIGCONT)


def _preempt(subject: Subject, chance: random.Random) -> None:
    _signal_all(subject.family(), signal.SIGTERM)
    _run_again(subject)


def _kill_job(subject: Subject, chance: random.Random, *, tear: bool = False) -> None:
    subject.family()
    subject.process.kill()
    subject.process.wait()
    if tear:
        with subject.folder.segment(subject.folder.epochs()[-1]).open("ab") as segment:
            segment.write(b'0badc0de {"is":"row","ro')
    _run_again(subject)


def _run_again(subject: Subject) -> None:
    subject.wait_for_exit()
    subject.start()
    subject.wait_for(lambda now: now.replicas[0].state is not ReplicaState.SERVING, limit_s=60)


ATTACKS = (
    Attack("kill a rank", partial(_signal_rank, signal.SIGKILL), Kind.CRASH, _has_ranks),
    Attack("freeze a rank", partial(_signal_rank, signal.SIGSTOP), Kind.STALL, _has_ranks),
    Attack("deadlock a rank", partial(_signal_rank, saboteur.DEADLOCK), Kind.STALL, _has_saboteur),
    Attack(
        "turn weights to NaN", partial(_spoil_weights, saboteur.POISON), Kind.CORRUPT, _has_weights_in_reach
    ),
    Attack("kill the supervisor", _kill_supervisor, Kind.CRASH),
    Attack("suspend the whole job", _suspend, None),
    Attack("pre-empt the whole job", _preempt, None),
    Attack("kill the job mid-write", partial(_kill_job, tear=True), None),
)

# Variations that a long campaign has time for.
MORE_ATTACKS = (
    Attack("segfault a rank", partial(_signal_rank, signal.SIGSEGV), Kind.CRASH, _has_ranks),
    Attack("kill a rank, and its heir", _kill_twice, Kind.CRASH, _has_ranks),
    Attack("spin a rank", partial(_signal_rank, saboteur.SPIN), Kind.STALL, _has_saboteur),
    Attack(
        "scramble the weights",
        partial(_spoil_weights, saboteur.SCRAMBLE),
        Kind.CORRUPT,
        _has_weights_in_reach,
    ),
)
