"""Retrievers that load models of their own: checked all at once, and run once for each work folder."""

import hashlib
import importlib.util
import inspect
import json
from pathlib import Path
from typing import Any

from opencompass.openicl.icl_retriever import BaseRetriever, TopkRetriever
from opencompass.registry import ICL_RETRIEVERS
from transformers import AutoModelForCausalLM, AutoTokenizer

from .errors import UnusableError, describe

_OF_EVERY_RETRIEVER = ("ice_separator", "ice_eos_token", "ice_num")


class Retrievers:
    """In place of OpenCompass's registry."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def build(self, config: Any) -> Any:
        if not _loads_models(config):
            return ICL_RETRIEVERS.build(config)
        settings = {name: value for name, value in config.items() if name != "dataset"}
        digest = hashlib.sha256(repr(settings).encode())
        for split in (config["dataset"].train, config["dataset"].test):
            digest.update(repr(split.to_dict()).encode())
        file = self._folder / f"{digest.hexdigest()[:16]}.json"
        if not file.exists():
            check(settings)
            examples = ICL_RETRIEVERS.build(config).retrieve()
            self._folder.mkdir(exist_ok=True)
            draft = file.with_suffix(".tmp")
            draft.write_text(json.dumps(examples))
            draft.replace(file)
        general = {name: config[name] for name in _OF_EVERY_RETRIEVER if name in config}
        retriever = BaseRetriever(config["dataset"], **general)
        retriever.retrieve = lambda: json.loads(file.read_text())
        return retriever


def check(config: Any) -> None:
    """Raises UnusableError with all that is missing."""
    if not _loads_models(config):
        return
    from sentence_transformers import SentenceTransformer

    parameters = inspect.signature(ICL_RETRIEVERS.get(config["type"])).parameters
    loaders: dict[str, Any] = {
        "sentence_transformers_model_name": lambda name: SentenceTransformer(name, device="cpu"),
        "tokenizer_name": AutoTokenizer.from_pretrained,
        "ce_model_name": AutoModelForCausalLM.from_pretrained,
    }
    missing: dict[str, None] = {}
    for setting in parameters.keys() & loaders:
        name = config.get(setting, parameters[setting].default)
        try:
            loaders[setting](name)
        except Exception as error:
            print(f"{name}: {describe(error)}")
            missing[f"Its retriever cannot load {name}: put a copy of that model in ./{name}/."] = None
    if not importlib.util.find_spec("faiss"):
        missing["Its retriever needs faiss: install faiss-cpu beside OpenCompass."] = None
    if missing:
        raise UnusableError(" ".join(sorted(missing)))


def _loads_models(config: Any) -> bool:
    kind = ICL_RETRIEVERS.get(config["type"])
    return isinstance(kind, type) and issubclass(kind, TopkRetriever)
