"""A model's tokenizer, loaded only when something needs it: transformers takes seconds to import."""

import functools
from importlib.util import find_spec
from typing import Any

from onward._engines.model_files import MODEL, local_folder
from onward._protocol.errors import OnwardError


class Tokenizers:
    def __init__(self, name: str, trust_remote_code: bool) -> None:
        self._name, self._trust_remote_code = name, trust_remote_code

    @functools.cached_property
    def required(self) -> Any:
        if find_spec("transformers") is None:
            raise OnwardError(f"This needs the tokenizer of {self._name}. Run: pip install transformers")
        from transformers import AutoTokenizer

        source = local_folder(self._name, MODEL) or self._name  # a cached folder loads without the hub
        try:
            return AutoTokenizer.from_pretrained(source, trust_remote_code=self._trust_remote_code)
        except Exception as error:  # each kind of tokenizer fails in its own way
            cause = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise OnwardError(f"Cannot load the tokenizer of {self._name}: {cause}") from error

    @functools.cached_property
    def optional(self) -> Any | None:
        """None for a name that only a server knows."""
        try:
            return self.required if local_folder(self._name, MODEL) else None
        except (OnwardError, OSError):
            return None
