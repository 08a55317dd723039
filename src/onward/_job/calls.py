"""Gives the requests of a script's calls their rows, by content and occurrence rather than by position."""

import contextlib
import hashlib
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from onward._job.resume import Resumption, new_seed, resume
from onward._journal.history import History
from onward._protocol.errors import OnwardError
from onward._protocol.paths import expand_home
from onward._protocol.requests import Image, Request, Sampling
from onward._protocol.results import ErrorCode
from onward._protocol.rows import InputRow
from onward._protocol.settings import Task
from onward._protocol.status import JobState

IMAGE_COUNT = "image_count"  # the field that stands for a call's images, which are not stored
_UNSEEDED = 1  # the fingerprint's lowest bit marks a sample that a new run of the script must draw again
_COSTLY_ERRORS = (ErrorCode.KILLS_ENGINE, ErrorCode.STALLS_ENGINE)
_DEFAULT_SAMPLING = asdict(Sampling())
_encode = msgspec.json.Encoder(order="deterministic").encode


def resume_calls(history: History, task: Task) -> Resumption:
    """Errors are tried again, as the script would have; so are samples, once the script has finished."""
    resumption, index = resume(history, task), history.index
    failed = history.read(index.failed_rows())
    void = [row.row for row in failed if row.outcome.error and row.outcome.error.code not in _COSTLY_ERRORS]
    if history.ended and history.ended.state is JobState.COMPLETE:
        void += (row for row in index.finished_rows(len(index)) if index.fingerprint(row) & _UNSEEDED)
    return Resumption(resumption.task, resumption.void_rows + void, resumption.notice)


class FolderDigests:
    """Tells whether the files at a path have changed, whatever engine reads them."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[object, str]] = {}

    def of(self, name: str, inspect: Callable[[str], str]) -> str:
        folder = Path(expand_home(name))
        if not os.path.exists(folder):  # noqa: PTH110 - pathlib's raises on a name that is too long
            return name
        files = sorted(path for path in (folder.iterdir() if folder.is_dir() else [folder]) if path.is_file())
        stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        if name not in self._known or self._known[name][0] != stamps:
            try:
                digest = inspect(name)
            except OnwardError:  # not a layout that Onward knows, so any change counts
                digest = hashlib.sha256(repr(stamps).encode()).hexdigest()
            self._known[name] = stamps, digest
        return self._known[name][1]


class Numbering:
    def __init__(self, history: History, model_digest: str) -> None:
        index = history.index
        self.total = len(index)
        self._model_digest = model_digest
        self._rows = {index.fingerprint(row): row for row in index.finished_rows(self.total)}
        self._vacant = deque(row for row in range(self.total) if row not in index)
        self._occurrences: Counter[bytes] = Counter()

    def row_for(self, request: Request, adapter_digest: str | None) -> InputRow:
        sampling = request.sampling
        params = {name: value for name, value in asdict(sampling).items() if value != _DEFAULT_SAMPLING[name]}
        bare = msgspec.to_builtins(replace(request, images=(), adapter=None))
        fields = {name: value for name, value in bare.items() if name not in ("row", "sampling")}
        fields |= {"params": params}
        identity = (self._model_digest, adapter_digest, fields, [_image_digest(i) for i in request.images])
        content = hashlib.blake2b(_encode(identity), digest_size=16).digest()
        self._occurrences[content] += 1
        digest = hashlib.blake2b(b"%b%d" % (content, self._occurrences[content]), digest_size=8).digest()
        fingerprint = int.from_bytes(digest, "little") & ~_UNSEEDED
        if sampling.temperature and sampling.seed is None:
            fingerprint, sampling = fingerprint | _UNSEEDED, replace(sampling, seed=new_seed())
        row = self._rows[fingerprint] if fingerprint in self._rows else self._new_row()
        work = replace(request, row=row, sampling=sampling, chosen=("temperature", *params))
        fields |= {"adapter": request.adapter} | (
            {IMAGE_COUNT: len(request.images)} if request.images else {}
        )
        return InputRow(row, fingerprint, _encode(fields), f"request {row}", work)

    def _new_row(self) -> int:
        if self._vacant:
            return self._vacant.popleft()
        self.total += 1
        return self.total - 1


class CallFeed:
    """Rows arrive in calls, in any order of their numbers, until the script ends."""

    error: BaseException | None = None
    position = 0
    checked = None

    def __init__(self, wake: Callable[[], None]) -> None:
        self.wake = wake
        self.total: int | None = None
        self.rows_seen = 0
        self.wants_probe = False
        self._rows: deque[InputRow] = deque()
        self._ended = False

    @property
    def exhausted(self) -> bool:
        return self._ended and not self._rows

    def add(self, rows: Iterable[InputRow], total: int) -> None:
        self.rows_seen = total
        self._rows += rows
        self.wake()

    def take(self) -> InputRow | None:
        try:
            return self._rows.popleft()
        except IndexError:
            return None

    def has_passed(self, row: int) -> bool:
        return True  # there is no telling whether the script will ask for it again

    def start(self) -> None:
        pass

    def close(self) -> None:
        self._rows.clear()
        self._ended = True
        self.wake()


def _image_digest(image: Image) -> str:
    with contextlib.suppress(OSError, ValueError):  # the supervisor will say what is wrong with it
        if not image.source.startswith("data:") and Path(image.source).is_file():
            return hashlib.sha256(Path(image.source).read_bytes()).hexdigest()
    return hashlib.sha256(image.data or image.source.encode()).hexdigest()
