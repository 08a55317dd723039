"""Finds the encoder for a model and a template."""

from collections.abc import Callable

from onward._engines.model_files import MODEL, local_folder
from onward._frontends.llamafactory.encoding import Encoder, TemplateEncoder
from onward._frontends.llamafactory.flags import Flags
from onward._frontends.llamafactory.installed import InstalledEncoder
from onward._frontends.llamafactory.templates import TEMPLATES
from onward._frontends.scripts.tokenizers import Tokenizers

_OLD_QWEN_SYSTEM = "You are a helpful assistant."


class ByteTokenizer:
    """For the sim engine, which takes any model name. Special tokens are known, but never found in text."""

    bos_token_id, eos_token_id = 256, 257

    def encode(self, text: str, **_options: object) -> list[int]:
        return list(text.encode())

    def decode(self, ids: list[int], **_options: object) -> str:
        return bytes(token for token in ids if token < self.bos_token_id).decode(errors="replace")

    def convert_tokens_to_ids(self, _token: str) -> int:
        return self.eos_token_id

    def add_tokens(self, *_tokens: object, **_options: object) -> None:
        pass

    add_special_tokens = add_tokens


def encoder_for(flags: Flags, engine: str, tell: Callable[[str], None]) -> Encoder:
    model = flags.model_name_or_path
    if (template := TEMPLATES.get(flags.template)) is None:
        return InstalledEncoder(flags)
    if flags.template == "qwen" and flags.default_system is None:
        tell(f'A model tuned with LLaMA-Factory 0.9.2 or older needs --default_system "{_OLD_QWEN_SYSTEM}"')
    if engine == "sim" and not local_folder(model, MODEL):
        tell(f"{model} is not on this machine, so the sim engine takes each byte for a token.")
        return TemplateEncoder(template, ByteTokenizer(), flags)
    tokenizer = Tokenizers(model, trust_remote_code=True).required
    known = len(tokenizer)
    encoder = TemplateEncoder(template, tokenizer, flags)
    if template.eos and tokenizer.eos_token_id >= known:
        tell(f"{model} has no token {template.eos}, so {flags.template} is probably not its template.")
    encoder.stop_token_ids = [token for token in encoder.stop_token_ids if token < known]
    return encoder
