"""A model on the hub is fetched by the launcher, and its server gets a folder. This needs the network."""

import os
import subprocess
from pathlib import Path

from onward._engines.servers.catalog import server_target
from onward._preflight.engine import resolve
from onward._protocol.settings import EngineSettings, Settings, Task
from tests.embedded.models import SMOLLM
from tests.http.folders import environment

PRINTS_ITS_MODEL = {"sglang/__init__.py": "", "sglang/launch_server.py": "import sys; print(sys.argv[2])"}


def test_two_replicas_share_one_download_of_the_resolved_commit(tmp_path):
    engine = EngineSettings(name="sglang", python=str(environment(tmp_path / "env", PRINTS_ITS_MODEL)))
    settings = resolve(Settings(task=Task(model=SMOLLM), engine=engine)).settings
    command = server_target(settings).command
    env = os.environ | command.env | {"HF_HUB_CACHE": str(tmp_path / "cache")}
    launchers = [subprocess.Popen(command.argv, env=env, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    (folder,) = {Path(launcher.communicate()[0].splitlines()[-1]) for launcher in launchers}
    assert folder.is_relative_to(tmp_path) and folder.name == settings.task.weights
    names = {path.name for path in folder.iterdir()}
    assert {"config.json", "tokenizer.json", "model.safetensors"} <= names
    assert not names & {"onnx", "training_args.bin"}
