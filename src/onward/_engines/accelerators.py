"""Whose cards this machine has, and the variables by which each maker's runtime is given some of them."""

import itertools
import os
import re
from collections.abc import Sequence
from enum import Enum
from pathlib import Path

_DEVICES = Path("/dev")
_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_CUDA, _HIP, _ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
_ASCEND = "ASCEND_RT_VISIBLE_DEVICES"
_ENTRY = re.compile(r"\d+|(GPU|MIG)-\S+")


class Vendor(Enum):
    """Each has its variables, in the order in which they count."""

    NVIDIA = (_CUDA,)
    AMD = (_HIP, _CUDA, _ROCR)  # the first two choose among the cards that the last has left
    ASCEND = (_ASCEND,)


def vendor() -> Vendor:
    """NVIDIA by default. Slurm sets AMD's variable beside NVIDIA's, so the driver counts first."""
    if _has_device("nvidia[0-9]*"):
        return Vendor.NVIDIA
    if _has_device("davinci[0-9]*") or os.environ.get(_ASCEND):
        return Vendor.ASCEND
    if _has_device("kfd") or os.environ.get(_HIP) or os.environ.get(_ROCR):
        return Vendor.AMD
    return Vendor.NVIDIA


def sees_gpu() -> bool:
    if vendor() is not Vendor.NVIDIA:
        return bool(other_cards())
    has_driver = _has_device("nvidia[0-9]*") or _has_device("dxg")  # the last is WSL's
    return has_driver and inherited_cards() != []


def variable_in_use() -> str:
    names: tuple[str, ...] = vendor().value
    return next((name for name in names if name in os.environ), names[0])


def inherited_cards() -> list[str] | None:
    """A runtime reads its variable up to the first entry that is not valid, such as -1."""
    if (value := os.environ.get(variable_in_use())) is None:
        return None
    return list(itertools.takewhile(_ENTRY.fullmatch, (entry.strip() for entry in value.split(","))))


def other_cards() -> list[str]:
    """The visible cards of AMD or Ascend. NVIDIA's are counted by its own library."""
    if (maker := vendor()) is Vendor.NVIDIA:
        return []
    if (inherited := inherited_cards()) is not None:
        return inherited
    count = _count_amd() if maker is Vendor.AMD else len(list(_DEVICES.glob("davinci[0-9]*")))
    return list(map(str, range(count)))


def variables_for(cards: Sequence[str]) -> dict[str, str]:
    """On AMD, vLLM does not start if HIP's variable and CUDA's differ."""
    name = variable_in_use()
    names = (_HIP, _CUDA) if vendor() is Vendor.AMD and name != _ROCR else (name,)
    return dict.fromkeys(names, ",".join(cards))


def _has_device(pattern: str) -> bool:
    return any(_DEVICES.glob(pattern))


def _count_amd() -> int:
    """The topology lists CPUs too, and in a container the cards that it was not given."""
    count = 0
    for node in _AMD_NODES.glob("*/properties"):
        try:
            facts = dict(re.findall(r"(\w+) (\d+)", node.read_text()))
        except OSError:
            continue
        is_gpu = facts.get("simd_count", "0") != "0"
        count += is_gpu and _has_device(f"dri/renderD{facts.get('drm_render_minor')}")
    return count
