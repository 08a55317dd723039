"""Looks at an engine once a tick, and says what is wrong with it."""

import asyncio
import os

import psutil

from onward._diagnosis.endings import cause_of_exit, count_oom_kills, describe_exit
from onward._engines.interface import Meter
from onward._protocol.incidents import Fault, Kind
from onward._protocol.requests import ROWS_PER_CLIENT
from onward._supervisor import compilers, gauges
from onward._supervisor.prober import Prober
from onward._supervisor.processes import Exit, ProcessTree
from onward._supervisor.startup import StartupWatch
from onward._supervisor.watchdog import Stage, Watchdog, counted_time
from onward._supervisor.workload import Workload

_FROZEN_S = 2.0  # suspending or continuing a whole job reaches its processes one after another
_COUNTER_LAG_S = 2.5  # an engine's own counter is read about once a second


class HealthMonitor:
    def __init__(
        self, tree: ProcessTree, workload: Workload, prober: Prober, watchdog: Watchdog, meter: Meter
    ) -> None:
        self.stage = Stage.HEALTHY
        self._tree = tree
        self._workload = workload
        self._prober = prober
        self._watchdog = watchdog
        self._coordinator = psutil.Process(os.getppid())
        self._oom_kills = count_oom_kills()
        self._frozen_s = 0.0
        self._meter = meter
        self._cpu_share = gauges.CpuShare()
        self._probe_steps = self._engine_steps = self._row_tokens = 0
        self._since_probe_s = 0.0
        self._liveness: asyncio.Task[None] | None = None
        watchdog.end_silence(ended_well=False)

    def job_is_suspended(self) -> bool:
        try:
            return self._coordinator.status() == psutil.STATUS_STOPPED
        except psutil.Error:
            return False

    def death(self) -> Fault | None:
        exit = self._tree.first_exit()
        return self._fault_of(exit) if exit else None

    def starting(self, elapsed_s: float, watch: StartupWatch, log_bytes: int) -> Fault | None:
        tick_s = counted_time(elapsed_s)
        if frozen := self._frozen(tick_s, moved=False):
            return frozen
        if not watch.hung(
            tick_s, gauges.vitals(self._tree.members, log_bytes=log_bytes, steps=self._prober.progress.steps)
        ):
            return None
        doing = "answer a test request" if self._prober.in_flight else "start"
        if watch.quiet_s >= watch.quiet_limit_s:
            summary = f"the engine did not {doing}, and showed no sign of life for {watch.quiet_s:.0f} s"
        else:
            summary = f"the engine did not {doing}, and loaded nothing for {watch.fruitless_s:.0f} s"
        return Fault(kind=Kind.STALL, cause="engine-stall", summary=summary)

    def serving(self, elapsed_s: float) -> Fault | None:
        watchdog = self._watchdog
        tick_s = counted_time(
            elapsed_s, self._cpu_share.read(self._tree.members) if watchdog.silent_s else 1.0
        )
        moved, stuck = self._workload.observe(tick_s)
        waiting = self._workload.waiting_rows()
        moved |= self._engine_moved(tick_s, rows_waiting=bool(waiting))
        if frozen := self._frozen(counted_time(elapsed_s), moved=moved):
            return frozen
        if moved or not (waiting or (self._prober.in_flight and not self._prober.progress.resting)):
            watchdog.end_silence(ended_well=moved)
            self.calm()
            return self._stuck(stuck) if stuck else None
        unread_chars = self._workload.unread_chars()
        self.stage = watchdog.silence(
            tick_s, compiling=compilers.program_runs(self._tree.members), unread_chars=unread_chars
        )
        if self.stage is Stage.HEALTHY:
            return None
        if self._liveness is None:
            self._liveness = asyncio.create_task(self._prober.one_token())
            return None
        return self._overdue(self._liveness, waiting) if self.stage is Stage.OVERDUE else None

    def calm(self) -> None:
        if self._liveness and not self._liveness.cancel():
            self._liveness.exception()  # a failed probe has only told us what the silence did
        self._liveness, self.stage = None, Stage.HEALTHY

    def _engine_moved(self, tick_s: float, *, rows_waiting: bool) -> bool:
        """Work done for our own probes must not hide rows that are stuck."""
        probe_moved = self._prober.progress.steps > self._probe_steps
        counter_moved = self._meter.steps > self._engine_steps
        self._probe_steps, self._engine_steps = self._prober.progress.steps, self._meter.steps
        self._since_probe_s = 0.0 if probe_moved else self._since_probe_s + tick_s
        if self._meter.counted > self._row_tokens:
            self._row_tokens = self._meter.counted
            return True
        return (probe_moved and not rows_waiting) or (counter_moved and self._since_probe_s > _COUNTER_LAG_S)

    def _overdue(self, liveness: "asyncio.Task[None]", waiting: list[int]) -> Fault:
        silent_s = self._watchdog.silent_s
        if waiting and liveness.done() and not liveness.exception():
            self._watchdog.end_silence(ended_well=False)
            self.calm()
            return self._stuck(waiting, silent_s)
        summary = f"no progress for {silent_s:.0f} s"
        return Fault(kind=Kind.STALL, cause="engine-stall", summary=summary, silent_s=silent_s)

    def _stuck(self, rows: list[int], engine_silent_s: float = 0.0) -> Fault:
        which = f"row {rows[0] % ROWS_PER_CLIENT} is" if len(rows) == 1 else f"{len(rows)} rows are"
        return Fault(
            kind=Kind.STALL,
            cause="engine-stall",
            summary=f"{which} stuck, while the engine answers other requests",
            silent_s=engine_silent_s,
            rows=tuple(rows),
            engine_lives=True,
        )

    def _frozen(self, tick_s: float, *, moved: bool) -> Fault | None:
        """A stopped or killed process needs no deadline, unless the engine is doing well without it."""
        stopped, killed = (
            ([], None) if moved else (gauges.stopped(self._tree.members), self._tree.killed_worker())
        )
        self._frozen_s = self._frozen_s + tick_s if stopped or killed else 0.0
        if self._frozen_s < _FROZEN_S:
            return None
        if killed:
            return self._fault_of(killed, silent_s=self._frozen_s)
        return Fault(
            kind=Kind.STALL,
            cause="rank-stall" if len(self._tree.members) > 1 else "engine-stall",
            rank=self._tree.rank_of(stopped[0]),
            summary=f"{self._name(stopped[0])} was stopped by a signal",
            silent_s=max(self._frozen_s, self._watchdog.silent_s),
        )

    def _fault_of(self, exit: Exit, silent_s: float = 0.0) -> Fault:
        cause = cause_of_exit(exit.code, oom_kills=count_oom_kills() - self._oom_kills)
        summary = f"{self._name(exit.pid)} {describe_exit(exit.code)}"
        if cause == "host-oom-kill":
            summary += " when the machine or container ran out of memory"
        silent_s = max(silent_s, self._watchdog.silent_s)
        return Fault(
            kind=Kind.CRASH,
            cause=cause,
            rank=self._tree.rank_of(exit.pid),
            summary=summary,
            silent_s=silent_s,
            exit_code=exit.code,
        )

    def _name(self, pid: int) -> str:
        rank = self._tree.rank_of(pid)
        return f"the engine's process {pid}" if rank is None else f"rank {rank} (pid {pid})"
