"""Made-up machines, environments and models."""

import json
from math import prod

from onward._protocol.settings import EngineSettings, Settings, Task

GIB = 2**30
CONFIG = {
    "model_type": "llama",
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "hidden_size": 3584,
    "num_hidden_layers": 28,
    "max_position_embeddings": 32768,
}


def gpu(**changes):
    usual = {"name": "NVIDIA A100", "capability": [8, 0], "total": 80 * GIB, "busy": 0, "ecc": 0, "pids": []}
    return usual | {"free": changes.get("total", usual["total"])} | changes


def write_tensor(path, name, shape):
    """A sparse file, which takes no room however large the tensor is."""
    size = 2 * prod(shape)
    header = json.dumps({name: {"dtype": "BF16", "shape": shape, "data_offsets": [0, size]}}).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)


def write_model(folder, size_bytes=1024, **config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    shards = {name: f"model-{name}.safetensors" for name in "ab"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    for name, shard in shards.items():
        write_tensor(folder / shard, name, [size_bytes // 4])
    return folder


def write_adapter(folder, rank, width=3584):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank}))
    write_tensor(folder / "adapter_model.safetensors", "layers.0.q_proj.lora_A.weight", [rank, width])
    return folder


def write_environment(folder, cuda="12.4", cublas="12.4.5.8"):
    packages = folder / "lib/python3.12/site-packages"
    (packages / "torch").mkdir(parents=True)
    (packages / "torch/version.py").write_text(f"cuda: Optional[str] = {cuda!r}\n")
    (record := packages / f"nvidia_cublas_cu12-{cublas}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: nvidia-cublas-cu12\nVersion: {cublas}\n")
    return str(folder / "bin/python")


def settings(model, name="vllm", adapter=None, dtype="auto", **engine):
    task = Task(model=str(model), adapter=adapter and str(adapter), dtype=dtype)
    return Settings(task=task, engine=EngineSettings(name=name, **engine))
