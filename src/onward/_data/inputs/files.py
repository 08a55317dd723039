"""Turn the files, folders and globs that a user names into the list of a job's input files."""

import glob
import os
import re
import stat
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from onward._data.inputs.formats import KNOWN_TYPES, format_of, short_name
from onward._data.inputs.sources import read_files
from onward._protocol.errors import OnwardError
from onward._protocol.paths import expand_home

_JOB_FOLDER = re.compile(r".*\.job(\..*)?", re.DOTALL)
_SUMMARY = re.compile(r"onward(_\d+)?\.row")
_WILDCARD = re.compile(r"[*?[]")
# What sits beside data under a data file's suffix: notes, and the indexes of data set libraries.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|changelog|requirements)\.txt|dataset_(infos?|dict)\.json", re.IGNORECASE
)


def find_files(patterns: Sequence[str | Path], ours: Sequence[Path]) -> list[Path]:
    """Absolute paths: the arguments in the order given, and each folder or glob in sorted order.

    `ours` holds the job's output file and its folder. A rerun finds the same files as the first run,
    whatever Onward has written among them since.
    """
    job_folders = [path for path in ours if path.is_dir()]
    outputs = [path for path in ours if path.is_file()]
    files = []
    for pattern in patterns:
        path = _absolute(pattern)
        try:
            is_file = os.path.lexists(path) and not path.is_dir()
            found = [path] if is_file else _expand(pattern, job_folders, outputs)
        except OSError as error:
            raise OnwardError(f"Cannot read {error.filename or pattern}: {error.strerror}.") from error
        for file in found:
            _check(file, outputs)
        files += found
    return files


def own_exports(files: Sequence[Path], patterns: Sequence[str], earlier: Collection[str]) -> list[Path]:
    """The outputs that have appeared among a job's inputs since its `earlier` ones, such as a partial export.

    A file that is named in full is meant, and so is one that is no more of an output than the others.
    """
    meant = {*map(_absolute, patterns), *map(Path, earlier)}
    new = {file: _summaries(file) for file in files if file not in meant}
    if not any(new.values()):
        return []
    usual = next((_summaries(file) for file in files if file in meant), min(new.values()))
    return [file for file, summaries in new.items() if summaries > usual]


def _summaries(file: Path) -> int:
    """How many jobs have added their `onward` field to its first row."""
    try:
        values = next((row.values for row in read_files([file])), {})
    except OnwardError:
        return 0  # the survey will say why
    names = [
        f"{name}.row" if isinstance(value, dict) and "row" in value else name
        for name, value in values.items()
    ]
    return sum(map(bool, map(_SUMMARY.fullmatch, names)))


def _absolute(pattern: str | Path) -> Path:
    if not str(pattern):
        raise OnwardError("An input's name is empty. Is a shell variable unset?")
    if str(pattern) == "-":
        raise OnwardError("Standard input cannot be read again on a resume. Save the rows to a file first.")
    # Links stay as they are: in a hub's cache, only the link's name has the suffix.
    path = Path(expand_home(pattern)).absolute()
    return path.parent.resolve() / path.name if ".." in path.parts[:-1] else path


def _expand(pattern: str | Path, job_folders: list[Path], outputs: list[Path]) -> list[Path]:
    path = _absolute(pattern)
    if path.is_dir():
        matches = set(_walk(path, job_folders))
    elif _WILDCARD.search(str(pattern)):
        matches = set(_glob(path, job_folders))
    else:
        hint = " Download it first." if "://" in str(pattern) else ""
        raise OnwardError(f"No such input: {pattern} (looked for {path}).{hint}")
    # Once the job has a folder, the output is its own. Until then it is the user's data, for `_check`.
    own = outputs if job_folders else []
    found = sorted(
        file for file in matches if _is_data(file) and not _is_product(file) and not _is_among(file, own)
    )
    if not found:
        raise OnwardError(
            f"No input files in {pattern}. Onward reads {KNOWN_TYPES}. "
            "Hidden files and Onward's own outputs are read only if you name them in full."
        )
    return found


def _glob(pattern: Path, job_folders: list[Path]) -> Iterator[Path]:
    root = next(parent for parent in pattern.parents if parent.is_dir())
    for match in glob.iglob(str(pattern.relative_to(root)), root_dir=root, recursive=True):  # noqa: PTH207
        path = root / match
        folders = [root / parent for parent in Path(match).parents][:-1]
        if any(_is_skipped(folder, job_folders) for folder in folders):
            continue
        if not path.is_dir():
            yield path
        elif not _is_skipped(path, job_folders):
            yield from _walk(path, job_folders)


def _walk(top: Path, job_folders: list[Path]) -> Iterator[Path]:
    def refuse(error: OSError) -> NoReturn:
        raise error  # `os.walk` would leave the folder's rows out in silence

    seen = set()
    for folder, subfolders, names in os.walk(top, onerror=refuse, followlinks=True):
        if (real := Path(folder).resolve()) in seen:  # a link back to where we have been
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(sub for sub in subfolders if not _is_skipped(Path(folder, sub), job_folders))
        yield from (Path(folder, name) for name in names)


def _is_skipped(folder: Path, job_folders: list[Path]) -> bool:
    hidden = folder.name.startswith(".") or folder.name == "__MACOSX"
    return hidden or bool(_JOB_FOLDER.fullmatch(folder.name)) or _is_among(folder, job_folders)


def _is_data(file: Path) -> bool:
    hidden = file.name.startswith((".", "~$"))  # the second is Excel's lock file
    return not hidden and format_of(file) is not None and not _NOT_DATA.fullmatch(file.name)


def _is_product(file: Path) -> bool:
    return file.name.endswith(".out.jsonl") or os.path.isdir(f"{file}.job")  # noqa: PTH112 - may be too long


def _is_among(path: Path, others: list[Path]) -> bool:
    return bool(others) and path.exists() and any(path.samefile(other) for other in others)


def _check(file: Path, outputs: list[Path]) -> None:
    name = short_name(file)
    try:
        if not stat.S_ISREG(file.stat().st_mode):
            raise OnwardError(
                f"{name} is a pipe or a device, which cannot be read again on a resume. "
                "Save the rows to a file first."
            )
        file.open("rb").close()
    except OSError as error:
        raise OnwardError(f"Cannot read {name}: {error.strerror}.") from error
    if _is_among(file, outputs):
        raise OnwardError(
            f"{name} is both an input and the output, and would be overwritten. Choose another with -o."
        )
    if format_of(file) is None:
        raise OnwardError(f"Cannot tell the format of {name}. Save or rename it as {KNOWN_TYPES}.")
