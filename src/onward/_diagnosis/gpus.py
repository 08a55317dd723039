"""Which GPUs there are and whether they answer. This process never touches the driver itself."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from onward._diagnosis.children import run_child
from onward._diagnosis.nvml import Driver, Gpu
from onward._engines.accelerators import inherited_cards, other_cards
from onward._protocol.interpreter import python_running

SILENT = "no answer in time"

_DRIVER_FILES = (Path("/dev/nvidiactl"), Path("/proc/driver/nvidia"), Path("/dev/dxg"))  # the last is WSL's
_NVML_LIMIT_S = 15.0  # without persistence mode, waking eight GPUs takes several seconds


@dataclass(frozen=True)
class Survey:
    driver: Driver
    gpus: tuple[Gpu, ...] = ()

    def visible(self) -> list[str]:
        inherited = inherited_cards()
        return [str(gpu.index) for gpu in self.gpus] if inherited is None else inherited

    def find(self, entry: str) -> Gpu | None:
        """CUDA numbers GPUs as NVML does if they are all alike, or with CUDA_DEVICE_ORDER=PCI_BUS_ID."""
        return next((gpu for gpu in self.gpus if entry == str(gpu.index) or gpu.uuid.startswith(entry)), None)

    def answers(self, entry: str) -> bool:
        if entry.startswith("MIG-"):  # a slice, which the survey does not list
            return any(not gpu.error for gpu in self.gpus)
        return (gpu := self.find(entry)) is not None and not gpu.error


def has_driver() -> bool:
    return any(path.exists() for path in _DRIVER_FILES)


def survey(limit_s: float | None = None) -> Survey | None:
    """None where there is no NVIDIA driver, and then no child is started."""
    return ask_nvml(limit_s) if has_driver() else None


def ask_nvml(limit_s: float | None = None) -> Survey | None:
    outcome = run_child(python_running("onward._diagnosis.nvml"), limit_s or _NVML_LIMIT_S)
    driver, gpus = Driver(error=SILENT) if outcome.code is None else None, {}
    for line in outcome.output.splitlines():
        with contextlib.suppress(msgspec.DecodeError):  # a warning
            record = msgspec.json.decode(line, type=Driver | Gpu)
            if isinstance(record, Driver):
                driver = record
            else:
                gpus[record.index] = record
    if driver is None:
        return None
    return Survey(driver, tuple(gpus.get(i) or Gpu(index=i, error=SILENT) for i in range(driver.count)))


def visible_gpus() -> list[str]:
    """The inherited entries as they stand, or else the index of every GPU."""
    if (inherited := inherited_cards()) is not None:
        return inherited
    found = survey()
    return found.visible() if found else other_cards()


def healthy_gpus() -> list[str] | None:
    """The visible entries that still answer. None if no driver is there to say."""
    found = survey()
    if found is None or found.driver.error:
        return None
    return [entry for entry in found.visible() if found.answers(entry)]
