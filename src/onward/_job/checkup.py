"""The doctor's quick checks, made just before a job first needs its engine."""

from pathlib import Path

from onward._job.recorder import Notice, Notify
from onward._job.replica import GaveUp
from onward._protocol.settings import Settings


def check_up(settings: Settings, job_folder: Path, notify: Notify) -> None:
    """Not earlier: a finished job needs no GPU, and a killed one's leftovers must be swept first."""
    from onward._preflight.quick import quick_checks

    findings = quick_checks(settings, job_folder)
    lines = {finding: f"{finding.text} {finding.fix}".strip() for finding in findings}
    for finding in findings:
        if not finding.fatal:
            notify(Notice(f"Warning: {lines[finding]}"))
    if fatal := [lines[finding] for finding in findings if finding.fatal]:
        raise GaveUp("\n".join(fatal), device=settings.engine.gpus is not None)
