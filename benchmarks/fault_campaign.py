"""Attack the real embedded engine at --tp 2 at random moments, and compare with an undisturbed run.

Everything is at its default, the stall deadline included. Exits with 1 if any target is missed.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from onward._drill.attacks import ATTACKS, MORE_ATTACKS
from onward._drill.drill import audit, deal
from onward._drill.subject import Subject, write_rows

LONGEST_PAUSE_S = 8.0


def schedule(faults, chance):
    """Every kind as often as any other, in random order."""
    kinds = [*ATTACKS, *MORE_ATTACKS]
    attacks = [kinds[number % len(kinds)] for number in range(faults)]
    chance.shuffle(attacks)
    return attacks


def spread(values):
    return f"{statistics.median(values):.1f} ({max(values):.1f})" if values else "-"


def print_table(injections):
    print("| Fault | Times | Noticed in, s: median (worst) | Next row in, s: median (worst) |")
    print("|---|---|---|---|")
    for attack in (*ATTACKS, *MORE_ATTACKS):
        own = [injection for injection in injections if injection.attack is attack]
        noticed = spread([injection.noticed_s for injection in own if injection.noticed_s is not None])
        print(f"| {attack.name} | {len(own)} | {noticed} | {spread([each.recovered_s for each in own])} |")


def undisturbed(folder, flags, rows):
    reference = Subject(folder / "rows.jsonl", folder / "undisturbed.jsonl", flags)
    reference.start("--limit", str(rows))
    reference.wait_for_exit()
    return [json.loads(line)["response"] for line in reference.output.read_bytes().splitlines()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--faults", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    chance, folder = random.Random(args.seed), Path(tempfile.mkdtemp(prefix="onward-campaign-"))
    flags = ["--model", args.model, "--engine=torch", "--dtype=float32", "--tp=2", "--concurrency=8"]
    write_rows(folder / "rows.jsonl")
    subject, injections = Subject(folder / "rows.jsonl", folder / "attacked.jsonl", flags), []
    print(f"The job is in {folder}", file=sys.stderr)
    began = time.monotonic()
    try:
        subject.start()
        subject.wait_for_a_row()
        for attack in schedule(args.faults, chance):
            time.sleep(chance.uniform(0, LONGEST_PAUSE_S))
            injections.append(injection := deal(attack, subject, chance))
            print(
                len(injections),
                attack.name,
                injection.noticed_s,
                injection.recovered_s,
                injection.complaint or "",
                file=sys.stderr,
            )
        found = audit(subject)
    finally:
        subject.stop()
    wall_s, ledger = time.monotonic() - began, subject.status().time
    expected = undisturbed(folder, flags, len(found.responses))
    changed = sum(got != wanted for got, wanted in zip(found.responses, expected, strict=True))
    lost = found.missing + sum(injection.lost for injection in injections)
    complaints = [
        f"{injection.attack.name}: {injection.complaint}" for injection in injections if injection.complaint
    ]

    harm = f"{lost} lost, {found.doubled} doubled, {changed} changed"
    print_table(injections)
    print(f"\n{len(injections)} faults; of {len(expected)} rows, {harm}")
    print(f"{found.survivors} processes left; {len(complaints)} faults misjudged", *complaints, sep="\n")
    print(f"The ledger holds {ledger.total_s():.0f} s of {wall_s:.0f} s: {ledger}")
    return 0 if found.clean and not (lost or changed or complaints) else 1


if __name__ == "__main__":
    sys.exit(main())
