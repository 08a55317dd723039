import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from onward._engines import model_files
from onward._engines.model_files import (
    check_transformers_can_load,
    indexed_files,
    inspect_adapter,
    inspect_model,
)
from onward._preflight import engine as preflight
from onward._preflight.engine import check_engine
from onward._protocol.errors import OnwardError
from onward._protocol.settings import EngineSettings, Settings, Task
from tests.embedded.models import GPT2, SMOLLM, SMOLVLM

LARGE_BYTES = 40 << 20


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "num_attention_heads": 9}))
    (folder / "tokenizer_config.json").write_text("{}")
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(LARGE_BYTES)
    return folder


def digest(folder):
    return inspect_model(str(folder)).digest


def test_the_digest_is_the_one_that_old_job_folders_hold(model):
    assert digest(model) == "57040a62bb1450024d3d30f563eeadea51bd388a"


def test_the_digest_ignores_place_time_and_unrelated_files(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy", copy_function=shutil.copyfile)
    (copy / "checkpoint-5").mkdir()
    for name in ("README.md", "trainer_state.json", "training_args.bin", "checkpoint-5/model.safetensors"):
        (copy / name).write_text("unrelated")
    assert digest(copy) == digest(model)


def test_the_digest_follows_the_weights_and_the_template(model):
    first = inspect_model(str(model))
    with (model / "model.safetensors").open("r+b") as file:
        file.seek(LARGE_BYTES // 3)
        file.write(b"\1" * (LARGE_BYTES // 200))
    retrained = digest(model)
    (model / "chat_template.jinja").write_text("{{ messages }}")
    assert len({first.digest, retrained, digest(model)}) == 3
    assert (first.has_chat_template, inspect_model(str(model)).has_chat_template) == (False, True)


@pytest.mark.parametrize("name", ["consolidated.safetensors", "gptq_model-4bit.safetensors", "weights.bin"])
def test_weights_may_have_any_name_but_not_on_the_torch_engine(model, name):
    (model / "model.safetensors").rename(model / "training_args.bin")
    with pytest.raises(OnwardError, match="has no weights"):
        digest(model)
    digests = set()
    for weights in ("one", "two"):
        (model / name).write_text(weights)
        digests.add(digest(model))
    assert len(digests) == 2
    with pytest.raises(OnwardError, match=f"has its weights in {name}"):
        check_transformers_can_load(str(model))


def test_an_index_names_the_shards(model):
    (model / "model.safetensors").rename(model / "layers-0.safetensors")
    shards = {"a": "layers-0.safetensors", "b": "outside.safetensors"}
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    with pytest.raises(OnwardError, match=r"lacks outside\.safetensors"):
        digest(model)
    (model / "outside.safetensors").write_text("weights")
    assert indexed_files(model) == list(shards.values())
    check_transformers_can_load(str(model))


def test_an_adapters_digest_follows_its_weights(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    digests = set()
    for weights in (b"one", b"two"):
        (tmp_path / "adapter_model.safetensors").write_bytes(weights)
        digests.add(inspect_adapter(str(tmp_path)))
    assert len(digests) == 2


@pytest.mark.parametrize(("name", "has_template"), [(SMOLLM, True), (SMOLVLM, True), (GPT2, False)])
def test_a_hub_model_is_known_by_its_commit(name, has_template):
    files = inspect_model(name)
    assert (len(files.digest), files.has_chat_template) == (40, has_template)


@pytest.mark.parametrize(
    ("files", "named", "cause"),
    [
        ({}, "absent", "no model folder"),
        ({"model.safetensors": ""}, "", "no config.json"),
        ({"config.json": "{}"}, "", "no weights"),
        ({"config.json": "{", "model.safetensors": ""}, "", "Cannot read"),
        ({"q4.gguf": ""}, "", "GGUF"),
        ({"q4.gguf": ""}, "q4.gguf", "GGUF"),
        ({"model.safetensors": ""}, "model.safetensors", "is a file"),
        ({"adapter_config.json": "{}"}, "", "--adapter"),
        (
            {
                "config.json": "{}",
                "model-1.safetensors": "",
                "model.safetensors.index.json": '{"weight_map": {"a": "model-2.safetensors"}}',
            },
            "",
            "lacks model-2",
        ),
    ],
)
def test_a_bad_folder_is_named_for_what_it_is(tmp_path, files, named, cause):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(OnwardError, match=cause):
        inspect_model(str(tmp_path / named))


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        if "silent" in self.path:
            self.rfile.read(1)  # until the client hangs up
            return
        status, code = (403, "GatedRepo") if "gated" in self.path else (404, "RepoNotFound")
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a/gated", "is gated"), ("a/absent", "There is no model"), ("a/silent", "no answer in 3 s")],
)
def test_hub_faults_are_told_apart_without_importing_torch(name, cause, tmp_path):
    script = (
        "import sys; from onward._engines import model_files as m; m._HUB_DEADLINE_S = 3\n"
        f"try: m.inspect_model({name!r})\n"
        "except m.OnwardError as error: print(error)\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.05,), daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "PATH": os.defpath,
        }
        said = subprocess.check_output([sys.executable, "-c", script], env=env, text=True, timeout=60)
        hub.shutdown()
    assert cause in said


def settings(model, **engine):
    return Settings(task=Task(model=str(model)), engine=EngineSettings(name="torch", **engine))


def test_ranks_must_divide_the_heads(model):
    check_engine(settings(model, tp=3))
    with pytest.raises(OnwardError, match="These values work: 1, 3, 9"):
        check_engine(settings(model, tp=2))


def test_missing_packages_come_with_their_command(model, monkeypatch):
    monkeypatch.setattr(preflight, "find_spec", lambda _: None)
    with pytest.raises(OnwardError, match="pip install torch transformers"):
        check_engine(settings(model))


def test_a_cached_model_without_its_vocabulary_is_not_taken_for_whole(tmp_path, monkeypatch):
    for name in ("config.json", "model.safetensors", "tokenizer_config.json"):
        (tmp_path / name).write_text("{}")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: str(tmp_path / "config.json"))
    assert model_files.local_folder(GPT2, model_files.MODEL) is None
    (tmp_path / "tokenizer.json").write_text("{}")
    assert model_files.local_folder(GPT2, model_files.MODEL) == tmp_path
