"""The checks that `run` makes by itself. They use no network and import no engine."""

from collections.abc import Iterator
from pathlib import Path

from onward._diagnosis.gpus import Survey, survey
from onward._engines.servers.catalog import PYTHON_SERVERS, SERVERS
from onward._engines.wheels import Wheels, dotted, installed_wheels
from onward._pool.placement.devices import runs_on_gpus, usable_gpus
from onward._preflight import devices, host
from onward._preflight.files import check_files
from onward._preflight.findings import Finding, Level, problem
from onward._protocol.settings import Settings

LOADS_MODEL = (*SERVERS, "torch")


def quick_checks(settings: Settings, job_folder: Path) -> list[Finding]:
    """Only what is wrong. A finding is fatal only if the engine is certain to fail."""
    findings = list(host.check_disks(job_folder))
    if settings.engine.name in LOADS_MODEL and not settings.engine.ray:
        found, wheels = survey(), installed_wheels(settings.engine.python)
        findings += check_machine_and_files(settings, found, wheels)
        findings += _check_cublas_wheel(settings, found, wheels)
    return [finding for finding in findings if finding.level is not Level.OK]


def check_machine_and_files(settings: Settings, found: Survey | None, wheels: Wheels) -> Iterator[Finding]:
    engine = settings.engine
    on_gpus = runs_on_gpus(engine, found, wheels)
    if found and on_gpus:
        yield from devices.check_gpus(settings, found, wheels)
    elif not found and engine.name in PYTHON_SERVERS and wheels.cuda:
        yield problem("no-gpu-visible", f"{engine.name} is installed for CUDA, and no NVIDIA driver answers.")
    yield from host.check_shared_memory(engine, on_gpus=on_gpus)
    yield from check_files(settings, usable_gpus(engine, found) if found and on_gpus else [])


def _check_cublas_wheel(settings: Settings, found: Survey | None, wheels: Wheels) -> Iterator[Finding]:
    """A warning only: the library that gets loaded may be another, and only some shapes fail."""
    names = [gpu.name for gpu in usable_gpus(settings.engine, found)] if found else []
    if wheels.cublas and devices.cublas_divides_by_zero(wheels.cublas, names):
        text = f"cuBLAS {dotted(wheels.cublas)} is installed, which can crash with signal 8 on an H20."
        yield problem("cublas-sigfpe", text)
