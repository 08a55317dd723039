"""What stands behind the model: a recorder on a benchmark's first pass, and a player on its second."""

import json
import zlib
from pathlib import Path

from .errors import UnusableError
from .rows import Call, Generation, Json, Slot, requests_for

_CHANGED = (
    "Its prompts were not the same when the answers were handed back. "
    "If its data changed meanwhile, run the command again with -r."
)


class Recorder:
    def __init__(self) -> None:
        self.calls: list[Call] = []

    def answer(self, call: Call) -> tuple[Json, int] | None:
        self.calls.append(call)
        return None

    def save(self, folder: Path, rows: int, seed: str) -> None:
        requests, slots = requests_for(self.calls, rows)
        with (folder / "requests.jsonl").open("w") as file:
            for number, request in enumerate(requests):
                if request["sampling"].get("temperature"):
                    own = zlib.crc32(f"{seed} {number}".encode()) >> 1
                    request["sampling"] = {**request["sampling"], "seed": own}
                file.write(json.dumps(request, separators=(",", ":")) + "\n")
        marked = [(*slot, _checksum(call)) for slot, call in zip(slots, self.calls, strict=True)]
        (folder / "slots.json").write_text(json.dumps(marked))


class Player:
    def __init__(self, folder: Path, rows: int) -> None:
        self.failures: dict[int, Json] = {}  # by row
        self.cut_off: set[int] = set()
        self._rows = rows
        self._slots = json.loads((folder / "slots.json").read_text())
        with (folder / "answers.jsonl").open("rb") as file:
            self._outcomes = [json.loads(line) for line in file]
        self._played = 0

    def answer(self, call: Call) -> tuple[Json, int] | None:
        """The outcome of the call's request, and which of its endings the call is. None if it failed."""
        if self._played == len(self._slots) or self._slots[self._played][2] != _checksum(call):
            raise UnusableError(_CHANGED)
        slot, row = Slot(*self._slots[self._played][:2]), self._played % self._rows
        self._played += 1
        outcome = self._outcomes[slot.request]
        if error := outcome.get("error") or _not_finite(outcome):
            self.failures[row] = error
            return None
        if isinstance(call, Generation) and any(c["finish_reason"] == "length" for c in outcome["choices"]):
            self.cut_off.add(row)
        return outcome, slot.ending

    def check_played_out(self) -> None:
        if self._played < len(self._slots):
            raise UnusableError(_CHANGED)


def _not_finite(outcome: Json) -> Json | None:
    logprobs = outcome.get("prompt_logprobs", [])[1:] + [s["logprob"] for s in outcome.get("scores", ())]
    return {"code": "rejected", "message": "a log-probability is not finite"} if None in logprobs else None


def _checksum(call: Call) -> int:
    return hash(tuple(call.tokens))  # of integers, so the same in every process
