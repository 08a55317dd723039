"""What `onward drill` does once its flags are read."""

import random
import shlex
import shutil
import tempfile
import time
from pathlib import Path

from onward._diagnosis.secrets import Redactor
from onward._drill.attacks import ATTACKS
from onward._drill.drill import Injection, audit, deal
from onward._drill.subject import Subject, write_rows
from onward._views.progress import say
from onward._views.words import counted, printable

_PAUSE_S = 2.0  # before each fault, so that there are new rows to lose
_ROW = "{:<26}{:>12}{:>14}{:>11}  {}"


def run_drill(flags: list[str]) -> bool:
    folder = Path(tempfile.mkdtemp(prefix="onward-drill-"))
    write_rows(folder / "rows.jsonl")
    subject = Subject(folder / "rows.jsonl", folder / "answers.jsonl", flags)
    say(Redactor()(f"Drilling: onward run {shlex.join(flags)}"))
    passed = True
    try:
        subject.start()
        subject.wait_for_a_row()
        passed = _attack_all(subject)
    finally:
        subject.stop()
        if passed:
            shutil.rmtree(folder)
    if not passed:
        say(f"The job and its log are kept in {folder}")
    return passed


def _attack_all(subject: Subject) -> bool:
    print(_ROW.format("Fault", "Noticed in", "Recovered in", "Rows lost", "").rstrip(), flush=True)
    chance, injections = random.Random(), []
    for attack in ATTACKS:
        if attack.applies(subject):
            print(f"{attack.name:<26}", end="", flush=True)  # a hang takes half a minute to show
            time.sleep(_PAUSE_S)
            injections.append(deal(attack, subject, chance))
            print(printable(_line(injections[-1]))[26:], flush=True)
        else:
            print(f"{attack.name:<26}  (out of reach with this engine)", flush=True)
    found = audit(subject)
    passed = found.clean and not any(injection.lost or injection.complaint for injection in injections)
    print(
        f"\n{'Passed' if passed else 'FAILED'}: {counted(len(injections), 'fault')}. "
        f"Of {counted(len(found.responses), 'row')}, {found.missing} lost, {found.doubled} doubled; "
        f"{found.survivors} processes left."
    )
    return passed


def _line(injection: Injection) -> str:
    noticed = "-" if injection.noticed_s is None else f"{injection.noticed_s:.1f} s"
    return _ROW.format(
        "", noticed, f"{injection.recovered_s:.1f} s", injection.lost, injection.complaint or ""
    ).rstrip()
