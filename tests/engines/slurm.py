"""A real Slurm of one node, with a network, a host name and a set of processes of its own. It needs root."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.job.cluster import LOOPBACK_UP
from tests.job.harness import wait_until

GPUS = 8  # they are only declared
_CONFIG = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/slurmd.log
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName=localhost CPUs={gpus} Gres=gpu:{gpus}
PartitionName=all Nodes=localhost Default=YES State=UP
"""
# Slurm's lookups fail on a machine whose only address is 127.0.0.1.
_SECOND_ADDRESS = (
    "; fcntl.ioctl(socket.socket(), 0x8916, struct.pack('16sH2x4B8x', b'lo:0', 2, 127, 0, 0, 2))"
)
_DAEMONS = """
hostname localhost && "$1" -c "$2" || exit
munged -F -f --socket=$3/munge.socket --key-file=$3/key --pid-file=$3/munged.pid --seed-file=$3/seed &
until [ -S $3/munge.socket ]; do sleep 0.1; done
slurmctld -D & slurmd -D & wait
"""


class Slurm:
    def __init__(self):
        self.home = home = Path(tempfile.mkdtemp(prefix="slurm-"))  # short, since it holds sockets
        (home / "key").write_bytes(os.urandom(64))
        (home / "slurm.conf").write_text(_CONFIG.format(home=home, gpus=GPUS))
        (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-{GPUS - 1}]\n")
        for number in range(GPUS):
            (home / f"gpu{number}").symlink_to(os.devnull)
        self._variables = {"SLURM_CONF": str(home / "slurm.conf")}
        apart = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        with (home / "daemons.log").open("w") as log:
            self._holder = subprocess.Popen(
                [*apart, "sh", "-c", _DAEMONS, "sh", sys.executable, LOOPBACK_UP + _SECOND_ADDRESS, home],
                env=os.environ | self._variables,
                stdout=log,
                stderr=log,
            )
        (self._first,) = wait_until(psutil.Process(self._holder.pid).children)

    def wait_until_idle(self):
        wait_until(lambda: (self.home / "slurmd.pid").exists(), 15)
        wait_until(lambda: self.run("sinfo", "--noheader", "--format=%t", check=False) == "idle", 15)

    def run(self, *argv, env=os.environ, check=True):
        enter = ["nsenter", f"--target={self._first.pid}", "--net", "--uts", "--pid", "--mount"]
        done = subprocess.run(
            [*enter, *map(str, argv)], env=env | self._variables, capture_output=True, text=True, timeout=60
        )
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout.strip()

    def job(self, number):
        words = self.run("scontrol", "show", "job", "--oneliner", number).split()
        return dict(word.partition("=")[::2] for word in words)

    def programs(self):
        found = []
        for process in self._first.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found.append(process.cmdline())
        return found

    def close(self):
        self._first.kill()
        self._holder.wait()
        shutil.rmtree(self.home, ignore_errors=True)
