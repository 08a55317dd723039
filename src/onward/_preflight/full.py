"""All of `onward doctor`: the quick checks, the hub, and trials in the engine's environment."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from onward._diagnosis.gpus import Survey, ask_nvml
from onward._engines.accelerators import other_cards, sees_gpu, variable_in_use
from onward._engines.servers.auto import choose_engine
from onward._engines.servers.catalog import GGUF_SERVERS, PYTHON_SERVERS, recipe_for
from onward._engines.wheels import installed_wheels
from onward._pool.placement.devices import runs_on_gpus, usable_gpus
from onward._preflight import host
from onward._preflight.engine import resolve
from onward._preflight.findings import Finding, fine, problem, refusal
from onward._preflight.hub import check_download, check_reachable, model_config
from onward._preflight.quick import LOADS_MODEL, check_machine_and_files
from onward._preflight.tensor_parallel import can_choose_tp, with_chosen_tp
from onward._preflight.trials import Trials
from onward._protocol.errors import OnwardError
from onward._protocol.settings import Settings

_MOST_CPU_RANKS = 8  # each one imports torch, which takes 300 MB


def full_checks(settings: Settings, folder: Path, *, chooses_tp: bool = False) -> Iterator[Finding]:
    """Yields each finding when it is known. The model's name may be empty."""
    yield from host.check_limits()
    yield from host.check_disks(folder)
    if settings.engine.name not in (*LOADS_MODEL, "auto"):
        yield fine("This engine loads no model here, so there is no more to check.")
        return
    required = bool(settings.task.model) or settings.engine.name != "auto"
    if unreachable := list(check_reachable(settings)):
        yield from unreachable
        settings = replace(settings, task=replace(settings.task, model="", adapter=None))
    try:
        if settings.engine.name == "auto":
            name, reason = choose_engine(settings, has_gpu=sees_gpu())
            settings = replace(settings, engine=replace(settings.engine, name=name))
            yield fine(f"The engine would be {name}: {reason}.")
        failed = False
        for finding in _check_engine(settings, required=required, chooses_tp=chooses_tp):
            failed |= finding.fatal
            yield finding
        if settings.task.model and not failed:
            resolve(settings)  # whatever else `run` would refuse
    except OnwardError as error:
        yield refusal(error)


def _check_engine(settings: Settings, *, required: bool, chooses_tp: bool) -> Iterator[Finding]:
    engine = settings.engine
    found, wheels = ask_nvml(), installed_wheels(engine.python)
    on_gpus = runs_on_gpus(engine, found, wheels)
    if not on_gpus:
        yield _without_gpus(found, lacks_cuda=wheels.cuda is None and engine.name == "torch")
    gpus = usable_gpus(engine, found) if found and on_gpus else []
    if chooses_tp and can_choose_tp(engine):
        settings, reason = with_chosen_tp(settings, gpus)
        yield from [fine(reason)] if reason else []
    yield from check_machine_and_files(settings, found, wheels)
    yield from check_download(settings, gpus)
    if engine.name in GGUF_SERVERS:
        recipe = recipe_for(settings)
        yield fine(f"{recipe.title} is at {recipe.locate()}.")
        return
    needs_cuda = wheels.cuda is not None and (on_gpus or engine.name in PYTHON_SERVERS)
    yield from _try_engine(settings, "cuda" if needs_cuda else "cpu", len(gpus), required=required)


def _without_gpus(found: Survey | None, *, lacks_cuda: bool) -> Finding:
    if cards := other_cards():
        return fine(f"{variable_in_use()} would give the job {len(cards)} cards. Only NVIDIA's are checked.")
    if found is None:
        return fine("There is no NVIDIA driver, so no GPU was checked.")
    if found.driver.error:
        return problem("no-gpu-visible", f"The NVIDIA driver fails: {found.driver.error}.")
    names = ", ".join(sorted({gpu.name for gpu in found.gpus if gpu.name})) or "a GPU"
    if lacks_cuda and found.visible():
        text = f"This host has {names}, but no torch that was built for CUDA."
        return problem(None, text, "pip install --force-reinstall torch")
    return fine(f"This host has {names}, which the checks for this engine leave out.")


def _try_engine(settings: Settings, device: str, gpus: int, *, required: bool) -> Iterator[Finding]:
    trials = Trials(settings.engine)
    yield from trials.check_packages(required=required)
    if trials.missing():
        return
    config = model_config(settings.task.model)
    model_type = "" if config.get("auto_map") else str(config.get("model_type") or "")
    with ThreadPoolExecutor(1) as pool:
        imported = pool.submit(trials.check_import, model_type)
        product = trials.check_product(device) if "torch" in trials.installed else []
        yield from product
        yield from imported.result()
    ranks = settings.engine.tp if settings.engine.tp > 1 else min(gpus, 2)
    enough = ranks <= (gpus if device == "cuda" else _MOST_CPU_RANKS)
    if ranks > 1 and enough and product and not any(finding.fatal for finding in product):
        yield trials.check_all_reduce(device, ranks)
