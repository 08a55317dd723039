"""The changes that Onward may make to an engine by itself. None of them changes what an answer means."""

from enum import Enum


class Remedy(str, Enum):
    """These names are stored in job folders: add to them, and rename none."""

    LOWER_LOAD = "lower-load"  # halve the rows in flight
    BENCH_GPU = "bench-gpu"  # go on without the GPU that has failed
    WAIT = "wait"  # pause before the next start

    # Flags, which each server's recipe spells in its own way. A memory share moves one step a time.
    LOWER_MEMORY_SHARE = "lower-memory-share"
    RAISE_MEMORY_SHARE = "raise-memory-share"
    EAGER = "eager"
    NO_CUSTOM_ALL_REDUCE = "no-custom-all-reduce"

    # Environment variables, which work for any engine that Onward starts.
    NO_P2P = "no-p2p"
    NO_NCCL_SHM = "no-nccl-shm"
    SPAWN_WORKERS = "spawn-workers"
    PRIVATE_COMPILE_CACHE = "private-compile-cache"

    @property
    def variable(self) -> tuple[str, str] | None:
        return _VARIABLES.get(self)

    @property
    def goes_in_steps(self) -> bool:
        return self in _STEPWISE


_VARIABLES = {
    Remedy.NO_P2P: ("NCCL_P2P_DISABLE", "1"),
    Remedy.NO_NCCL_SHM: ("NCCL_SHM_DISABLE", "1"),
    Remedy.SPAWN_WORKERS: ("VLLM_WORKER_MULTIPROC_METHOD", "spawn"),
}
_STEPWISE = (
    Remedy.LOWER_LOAD,
    Remedy.BENCH_GPU,
    Remedy.WAIT,
    Remedy.LOWER_MEMORY_SHARE,
    Remedy.RAISE_MEMORY_SHARE,
)
