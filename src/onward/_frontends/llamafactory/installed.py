"""The templates that only an installed LLaMA-Factory has."""

import contextlib
import importlib
import sys
from importlib.util import find_spec
from typing import Any

import PIL.Image

from onward._data.inputs.source_row import BadRow
from onward._frontends.llamafactory.examples import Example
from onward._frontends.llamafactory.flags import Flags
from onward._frontends.llamafactory.templates import TEMPLATES
from onward._protocol.errors import OnwardError, UsageError


class InstalledEncoder:
    def __init__(self, flags: Flags) -> None:
        if find_spec("llamafactory") is None:
            raise UsageError(
                f"Onward has no template {flags.template!r}. It has {', '.join(sorted(TEMPLATES))}. "
                "For LLaMA-Factory's others, run: pip install llamafactory"
            )
        self._flags = flags
        try:
            with contextlib.redirect_stdout(sys.stderr):  # where its log belongs
                self.tokenizer, self._processor, self._template = _load(flags)
        except Exception as error:  # whatever its release raises
            raise OnwardError(
                f"LLaMA-Factory cannot load the template {flags.template!r}: {error}"
            ) from error
        self._plugin = self._template.mm_plugin
        self._plugin.expand_mm_tokens = False  # the engine does that
        self.stop_token_ids: list[int] = sorted(self._template.get_stop_token_ids(self.tokenizer))

    def encode(self, example: Example) -> tuple[list[int], list[int]]:
        media: Any = (list(example.images), [], [])
        try:
            turns = [turn._asdict() for turn in example.turns]
            turns = self._plugin.process_messages(turns, *media, self._processor)
            prompt, label = self._template.encode_oneturn(
                self.tokenizer, turns, example.system, example.tools
            )
            prompt, _ = self._plugin.process_token_ids(prompt, None, *media, self.tokenizer, self._processor)
        except Exception as error:
            raise BadRow(f"LLaMA-Factory cannot encode it: {error}") from error
        return prompt, label + [self.tokenizer.eos_token_id] * self._template.efficient_eos

    def fit(self, picture: PIL.Image.Image) -> PIL.Image.Image:
        limits = {name: getattr(self._flags, name) for name in ("image_max_pixels", "image_min_pixels")}
        fitted: PIL.Image.Image = self._plugin._regularize_images([picture], **limits)["images"][0]
        return fitted


def _load(flags: Flags) -> tuple[Any, Any, Any]:
    data, hparams, model = (
        importlib.import_module(f"llamafactory.{m}") for m in ("data", "hparams", "model")
    )
    loaded = model.load_tokenizer(hparams.ModelArguments(model_name_or_path=flags.model_name_or_path))
    arguments = hparams.DataArguments(template=flags.template)
    arguments.default_system, arguments.enable_thinking = flags.default_system, flags.enable_thinking
    template = data.get_template_and_fix_tokenizer(loaded["tokenizer"], arguments)
    return loaded["tokenizer"], loaded["processor"], template
