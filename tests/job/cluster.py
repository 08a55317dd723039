"""A real Ray cluster on this machine, in a network namespace of its own."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import psutil

from tests.doctor.machines import gpu
from tests.job.harness import wait_until

ADDRESS = "127.0.0.1:6379"
_RAY = str(Path(sys.executable).with_name("ray"))
_FAKE_NVML = Path(__file__).parents[1] / "doctor" / "fake"
_UNSHARE = ["unshare", "--map-root-user", "--net", "--mount"]
_SMALL = ["--node-ip-address=127.0.0.1", "--object-store-memory=80000000", "--disable-usage-stats"]
LOOPBACK_UP = (
    "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH14x', b'lo', 1))"
)


def namespaces_work():
    return (
        shutil.which("unshare") and subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode == 0
    )


class Cluster:
    """Its nodes cannot see the folder `hidden`. Its head has no CPU, and so gets no replica."""

    def __init__(self, hidden):
        self._name = uuid.uuid4().hex
        self._temp = tempfile.mkdtemp(prefix="ray-")  # short, since it holds sockets
        self._started = []
        hold = 'mount -t tmpfs none "$1" && "$2" -c "$3" && echo && exec cat'
        self._holder = subprocess.Popen(
            [*_UNSHARE, "sh", "-c", hold, "sh", hidden, sys.executable, LOOPBACK_UP],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline()
        token = Path(self._temp, "token")
        token.write_text(uuid.uuid4().hex)
        self.enter = [
            *("env", "RAY_AUTH_MODE=token", f"RAY_AUTH_TOKEN_PATH={token}"),
            *("nsenter", f"--target={self._holder.pid}", "--user", "--preserve-credentials", "--net"),
        ]

    def start_head(self):
        self._start("head", "--head", "--num-cpus=0", "--include-dashboard=false", f"--temp-dir={self._temp}")

    def add(self, node, *, cpus=1, gpus=0):
        """Its GPUs are only declared, and described by the fake of NVIDIA's binding."""
        cards = [gpu(uuid=f"GPU-{node}{index}") for index in range(gpus)]
        machine = {
            "PYTHONPATH": str(_FAKE_NVML),
            "FAKE_NVML": json.dumps({"gpus": cards, "cuda": 12040, "error": None}),
        }
        self._start(node, f"--address={ADDRESS}", f"--num-cpus={cpus}", f"--num-gpus={gpus}", **machine)

    def processes(self, node=""):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("ONWARD_TEST_NODE", "").startswith(f"{self._name}/{node}"):
                    found.append(process)
        return found

    def engines(self):
        """Supervisors too."""
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                if any(word.startswith("onward._") for word in process.cmdline()):
                    found.append(process)
        return found

    def node_of(self, pid):
        return psutil.Process(pid).environ()["ONWARD_TEST_NODE"].partition("/")[2]

    def signal(self, node, number):
        for process in self.processes(node):
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def close(self):
        wait_until(lambda: self.signal("", 9) or not self.processes())
        self._holder.communicate()
        shutil.rmtree(self._temp, ignore_errors=True)

    def _start(self, node, *flags, **more):
        variables = (
            os.environ
            | more
            | {
                "ONWARD_TEST_NODE": f"{self._name}/{node}",
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_enable_worker_prestart": "0",
                "RAY_memory_monitor_refresh_ms": "0",  # other tests share this machine's memory
            }
        )
        variables.pop("CUDA_VISIBLE_DEVICES", None)
        ports = f"--dashboard-agent-listen-port={52365 + len(self._started)}"
        self._started.append(node)
        with tempfile.TemporaryFile("w+") as output:
            argv = [*self.enter, "--mount", _RAY, "start", *_SMALL, ports, *flags]
            code = subprocess.run(argv, env=variables, stdout=output, stderr=output, timeout=120).returncode
            output.seek(0)
            assert code == 0, output.read()
