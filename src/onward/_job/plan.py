"""Everything that can be checked before a job touches its folder or loads a model."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from onward._data.inputs.files import find_files
from onward._data.inputs.formats import short_name
from onward._data.inputs.prepare import Preparer
from onward._data.outputs.export import check_output
from onward._job.options import Options, engine_of, task_of
from onward._job.source import FileSource, ObjectSource, Source, as_paths, as_rows
from onward._journal.folder import JobFolder
from onward._pool.placement import cluster_has_gpus, place
from onward._pool.placement.interface import Placement
from onward._preflight.engine import caveats, fit, resolve
from onward._preflight.tensor_parallel import choose_tp
from onward._protocol.errors import OnwardError
from onward._protocol.paths import expand_home
from onward._protocol.requests import Request
from onward._protocol.settings import Settings, Task


@dataclass(frozen=True)
class Plan:
    settings: Settings
    placement: Placement
    source: Source
    folder: JobFolder
    has_chat_template: bool | None  # unknown for a server
    notes: list[str]  # for the user, as are the next
    warnings: list[str]
    fresh: bool
    retry_failed: bool

    def preparer(self, task: Task) -> Preparer:
        return Preparer(task, has_chat_template=self.has_chat_template)


def make_plan(rows: Any, options: Options, *, splits_reasoning: bool = False) -> Plan:
    """`options` must name an output or a job. Raises OnwardError.

    A front end that stands in for another program leaves thinking in the answer, as that program does.
    """
    if sys.platform != "linux":
        raise OnwardError("Onward supervises its engines through /proc, and so runs jobs only on Linux.")
    task, engine = replace(task_of(options), splits_reasoning=splits_reasoning), engine_of(options)
    output = None if options.output is None else Path(expand_home(options.output)).absolute()
    folder = JobFolder(Path(expand_home(options.job or f"{output}.job")).absolute())
    source: Source
    if (paths := as_paths(rows)) is None:
        source = ObjectSource(as_rows(rows), options.limit)
    else:
        source = FileSource(find_files(paths, [folder.path, *filter(None, [output])]), options.limit)
    folder.check_usable()
    if output:
        check_destination(output, folder)
    settings = Settings(
        task=task,
        engine=engine,
        inputs=tuple(map(str, source.files)),
        output=str(output) if output else None,
        response_field=options.response_field,
        limit=options.limit,
    )
    Preparer(task, has_chat_template=None)  # a typo in a template should not wait for the hub
    resolved = resolve(settings, has_gpu=cluster_has_gpus(engine.ray) if engine.ray else None)
    preparer = Preparer(with_seed(resolved.settings.task, 0), has_chat_template=resolved.has_chat_template)
    source.check(preparer)
    first_rows = (preparer.prepare(number, row).work for number, row in enumerate(source.head()))
    requests = [work for work in first_rows if isinstance(work, Request)]
    settings, split = (resolved.settings, None) if options.tp else choose_tp(resolved.settings)
    placement = place(settings.engine)
    if split and placement.replicas > 1:
        split += f" The GPUs hold {placement.replicas} such replicas."
    settings = fit(settings, requests)
    return Plan(
        settings=settings,
        placement=placement,
        source=source,
        folder=folder,
        has_chat_template=resolved.has_chat_template,
        notes=[note for note in (resolved.choice, split) if note],
        warnings=caveats(settings, requests, has_chat_template=resolved.has_chat_template),
        fresh=options.fresh,
        retry_failed=options.retry_failed,
    )


def default_output(first_input: str) -> Path:
    path = Path(expand_home(first_input)).absolute()
    if not path.exists() and any(wildcard in first_input for wildcard in "*?["):
        path = next(parent for parent in path.parents if parent.is_dir())
    path = path.resolve() if path.name in ("", "..") else path
    return path.parent / f"{path.name}.out.jsonl"


def check_destination(output: Path, folder: JobFolder) -> None:
    if folder.owns(output):
        raise OnwardError(f"{short_name(output)} belongs to the job folder. Choose another output with -o.")
    check_output(output)


def with_seed(task: Task, seed: int | None) -> Task:
    """The user's own seed wins."""
    if task.sampling.seed is not None:
        return task
    return replace(task, sampling=replace(task.sampling, seed=seed))
