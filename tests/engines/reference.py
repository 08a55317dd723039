"""What transformers makes of a request, in float32. Every engine is held to this."""

import contextlib
import functools

import torch
from peft import PeftModel
from transformers import AutoTokenizer, GenerationConfig

from tests.embedded.models import load_model


class Reference:
    def __init__(self, model, adapters=()):
        torch.set_num_threads(1)  # the engine needs the other cores
        self.tokens = functools.cache(self._generate)
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        base = load_model(model)
        base.generation_config = GenerationConfig(eos_token_id=self.tokenizer.eos_token_id, pad_token_id=0)
        self._model = PeftModel.from_pretrained(base, adapters[0], "adapter0") if adapters else base
        for number, adapter in enumerate(adapters[1:], 1):
            self._model.load_adapter(adapter, f"adapter{number}")

    def encode(self, text):
        return self.tokenizer.encode(text)

    def spellings(self, token):
        """As text, by id, and as LMDeploy has it."""
        return (
            self.tokenizer.decode([token]),
            f"token_id:{token}",
            self.tokenizer.convert_ids_to_tokens(token),
        )

    def chat(self, messages, **options):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, **options
        )

    def _generate(self, prompt, count, *, adapter=None, **options):
        ids = torch.tensor([self.encode(prompt)])
        with self._using(adapter):
            made = self._model.generate(input_ids=ids, max_new_tokens=count, do_sample=False, **options)
        return made[0, ids.shape[1] :].tolist()

    def text(self, prompt, count, **options):
        return self.tokenizer.decode(self.tokens(prompt, count, **options), skip_special_tokens=True)

    def logprobs(self, ids, adapter=None):
        """Over the vocabulary, after each of these tokens."""
        with self._using(adapter), torch.no_grad():
            return self._model(torch.tensor([ids])).logits[0].log_softmax(-1)

    def score(self, context, continuation):
        first, ids = len(self.encode(context)), self.encode(context + continuation)
        table = self.logprobs(ids)[first - 1 : -1]
        logprob = sum(float(row[token]) for row, token in zip(table, ids[first:], strict=True))
        return logprob, len(ids) - first, table.argmax(-1).tolist() == ids[first:]

    def _using(self, adapter):
        if adapter is not None:
            self._model.set_adapter(f"adapter{adapter}")
        elif isinstance(self._model, PeftModel):
            return self._model.disable_adapter()
        return contextlib.nullcontext()
