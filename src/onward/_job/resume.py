"""May this run carry on from what the job folder holds? Two tasks' answers are never mixed."""

import secrets
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from onward._data.inputs.formats import short_name
from onward._job.options import flag
from onward._job.plan import with_seed
from onward._journal.history import History
from onward._protocol.errors import OnwardError
from onward._protocol.incidents import Lessons
from onward._protocol.remedies import Remedy
from onward._protocol.settings import SIMULATED, EngineSettings, Task

_SEED_BITS = 31
_SHOWN_CHARS = 100


class SettingsChangedError(OnwardError):
    pass


@dataclass(frozen=True)
class Resumption:
    task: Task  # with its seed
    void_rows: list[int] = field(default_factory=list)  # recorded, but no longer valid
    notice: str | None = None


def new_seed() -> int:
    return secrets.randbits(_SEED_BITS)


def new_job(task: Task) -> Resumption:
    return Resumption(with_seed(task, new_seed()))


def resume(history: History, task: Task) -> Resumption:
    """Raises OnwardError, with the difference, if the recorded answers are for another task."""
    name, index = short_name(history.folder.path), history.index
    if history.settings is None:
        if len(index):
            raise OnwardError(
                f"The settings of {name} are lost, so it cannot resume. Start again with --fresh."
            )
        return new_job(task)
    old = history.settings.task
    new = with_seed(task, old.sampling.seed)
    if index.has_answers() and old.weights != SIMULATED:
        new = replace(new, splits_reasoning=old.splits_reasoning)
    changes = _differences(old, new)
    if not changes:
        return Resumption(replace(new, weights=new.weights or old.weights))
    recorded = list(index.finished_rows(len(index)))
    if not index.has_answers():
        return Resumption(new, recorded)
    if old.weights == SIMULATED != new.weights:
        return Resumption(
            new, recorded, f"The {len(recorded):,} rows in {name} were simulated, and are redone."
        )
    raise SettingsChangedError(
        f"{name} holds answers that were made with other settings:\n"
        + "".join(f"  {name}: was {_show(was)}, now {_show(now)}\n" for name, was, now in changes)
        + "Restore those settings to resume, add --fresh to set the old job aside, "
        "or name another output with -o."
    )


def still_true(lessons: Lessons, old: EngineSettings, new: EngineSettings) -> Lessons:
    """What was learned of one engine says nothing of another, and a new --concurrency is the user's word."""
    if (old.name, old.command, old.args, old.tp) != (new.name, new.command, new.args, new.tp):
        return Lessons()
    if old.concurrency != new.concurrency:
        others = [done for done in lessons.remedies if done.remedy is not Remedy.LOWER_LOAD]
        return replace(lessons, load_limit=None, remedies=others)
    return lessons


def _differences(old: Task, new: Task) -> list[tuple[str, object, object]]:
    was, now = _comparable(old), _comparable(new)
    for name, digest in (("model", "weights"), ("adapter", "adapter_weights")):
        digests = (was[digest], now[digest])
        if None in digests and SIMULATED not in digests:  # a server's files cannot be seen
            del now[digest]
        elif digests[0] == digests[1] != SIMULATED:  # the same files, perhaps moved
            del now[name]
    labels = {"weights": "the model's files", "adapter_weights": "the adapter's files"}
    labels |= {"extra": "--param", "seeded": "a seed for each row"}
    return [(labels.get(name, flag(name)), was[name], now[name]) for name in now if was[name] != now[name]]


def _comparable(task: Task) -> dict[str, object]:
    fields: dict[str, object] = msgspec.structs.asdict(task) | msgspec.structs.asdict(task.sampling)
    del fields["sampling"], fields["splits_reasoning"]
    return fields


def _show(value: object) -> str:
    text = "not set" if value in (None, ()) else repr(list(value) if isinstance(value, tuple) else value)
    return (
        text if len(text) <= _SHOWN_CHARS else f"{text[: _SHOWN_CHARS // 2]} ... {text[-_SHOWN_CHARS // 2 :]}"
    )
