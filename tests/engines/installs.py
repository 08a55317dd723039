"""Where install.sh puts the engines, and how they are run on a small machine without a GPU."""

import contextlib
import ctypes
import fcntl
import os
import socket
import struct
from pathlib import Path

ROOT = Path(__file__).parents[2] / ".engines"
RELEASES = [
    line for line in Path(__file__).with_name("releases.txt").read_text().splitlines() if line[0] != "#"
]

VLLM_ARGS = ["--enforce-eager", "--gpu-memory-utilization=0.05", "--kv-cache-memory-bytes=268435456"]
VLLM_ENV = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}

_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1


def engine_of(release):
    return release.partition("-")[0]


def installed(engine):
    if not (ROOT / engine / "installed").exists():
        raise RuntimeError(f"{engine} is not installed. Run: tests/engines/install.sh {engine}")
    return ROOT / engine


@contextlib.contextmanager
def loopback_only():
    """torch.distributed listens on every interface. Where we may, give it a network with only one."""
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open() as outside:
        if libc.unshare(_CLONE_NEWNET) != 0:
            yield
            return
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
            yield
        finally:
            if libc.setns(outside.fileno(), _CLONE_NEWNET) != 0:
                raise OSError(f"process {os.getpid()} cannot return to its own network")
