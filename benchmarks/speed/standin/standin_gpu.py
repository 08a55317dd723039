"""An executor for vLLM 0.32 that takes a GPU's time over each step, and computes no model.

The front end, the scheduler, the cache's accounting and the server stay vLLM's own. Put this folder on
PYTHONPATH, and pass `--distributed-executor-backend standin_gpu.StandinGpu`. STANDIN_GPU is a JSON `Card`.

Every token and log-probability is a function of the whole text before it and of the seed, so two drivers
agree only if they asked for the same. A prompt that ends in "#120" gets an answer of about 120 tokens.
"""

import json
import os
import re
import time
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer
from vllm import envs
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, LogprobsLists, LogprobsTensors, ModelRunnerOutput

_FIRST_WORD, _WORDS = 1000, 29_000  # ordinary tokens in any vocabulary
_MIXER, _PRIME = 7919, 1_000_003  # without the prime, every answer ends up repeating one token
_BEST_LOGPROB = -0.5
_LENGTH_SPREAD = 0.1  # between the samples of one prompt

# With no OpenMP threads to lose, the core can be forked. The CPU platform would import everything again.
envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"


@dataclass(frozen=True)
class Card:
    """The defaults are about those of an 8B model on an H100."""

    step_ms: float = 10
    prefill_us: float = 30  # for each token of a prompt that is not in the cache
    cache_tokens: int = 400_000
    sequences: int | None = None  # stands for the limit that vLLM picks on a larger card
    report: str | None = None  # a file for the totals so far, written whenever the card falls idle


def _best(state):
    return _FIRST_WORD + state * _MIXER % _PRIME % _WORDS


def _logprob(state, token):
    return np.where(token == _best(state), _BEST_LOGPROB, -2 - (state + token * _MIXER) % 1000 / 100)


class _Sequence:
    """Its state after some tokens is their sum, each weighted by its place."""

    __slots__ = ("end", "length", "params", "prompt", "state", "states")

    def __init__(self, prompt, params, answer_tokens):
        self.prompt, self.params, self.length = np.array(prompt), params, len(prompt)
        self.states = np.cumsum(self.prompt * np.arange(1, len(prompt) + 1))
        seed = (params.seed or 0) if params.temperature else 0
        self.state = int(self.states[-1]) + seed
        spread = _LENGTH_SPREAD * (seed * _MIXER % 201 - 100) / 100 if seed else 0
        self.end = answer_tokens and self.length + round(answer_tokens * (1 + spread))

    def candidates(self, token):
        """The token that was written, and those whose log-probabilities were asked for."""
        params, best = self.params, _best(self.state)
        ids = np.array([token, *(params.logprob_token_ids or range(best, best + params.logprobs))])
        return ids, _logprob(self.state, ids)

    def prompt_logprobs(self):
        states = self.states[:-1, None]
        ids = np.hstack([self.prompt[1:, None], _best(states) + np.arange(self.params.prompt_logprobs)])
        ranks = 1 + (ids[:, 0] != _best(states[:, 0]))
        values = _logprob(states, ids).astype(np.float32)
        return LogprobsTensors(*map(torch.from_numpy, (ids.astype(np.int32), values, ranks.astype(np.int32))))


class _Step(Future):
    def __init__(self, output, ends_at=0.0):
        super().__init__()
        self.set_result(output)
        self._ends_at = ends_at

    def result(self, timeout=None):
        time.sleep(max(0.0, self._ends_at - time.monotonic()))
        return super().result()


class StandinGpu(Executor):
    @classmethod
    def supports_async_scheduling(cls):
        return True

    def _init_executor(self):
        self._card = Card(**json.loads(os.environ.get("STANDIN_GPU", "{}")))
        self.scheduler_config.async_scheduling = True  # as on a GPU; the CPU platform turns it off
        self.scheduler_config.max_num_seqs = self._card.sequences or self.scheduler_config.max_num_seqs
        self._tokenizer = Tokenizer.from_file(f"{self.model_config.tokenizer}/tokenizer.json")
        self._stop_token = self.model_config.hf_text_config.eos_token_id
        self._sequences, self._step, self._free_at = {}, None, 0.0
        self._totals = dict.fromkeys(("steps", "prefilled", "generated", "most_sequences", "busy_s"), 0)
        self._totals["step_tokens"] = self.scheduler_config.max_num_batched_tokens

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        block_tokens = self.cache_config.block_size
        layer = FullAttentionSpec(block_size=block_tokens, num_kv_heads=1, head_size=64, dtype=torch.float16)
        match method:
            case "get_kv_cache_spec":
                return [{"only": layer}]
            case "get_supported_kv_cache_layouts":
                return [["LBHNC"]]
            case "determine_available_memory":
                return [self._card.cache_tokens // block_tokens * layer.page_size_bytes]
            case "get_supported_tasks":
                return [("generate",)]
        return [] if method == "compile_or_warm_up_model" else [None]

    def check_health(self):
        pass

    def execute_model(self, scheduled, non_block=False):
        for name in scheduled.finished_req_ids:
            self._sequences.pop(name, None)
        if not scheduled.total_num_scheduled_tokens:
            self._report()
            return _Step(EMPTY_MODEL_RUNNER_OUTPUT)
        old = scheduled.scheduled_cached_reqs
        computed = dict(zip(old.req_ids, old.num_computed_tokens, strict=True))
        for new in scheduled.scheduled_new_reqs:
            prompt, computed[new.req_id] = new.prompt_token_ids, new.num_computed_tokens
            asked = re.search(r"#(\d+)$", self._tokenizer.decode(prompt[-8:]))
            self._sequences[new.req_id] = _Sequence(prompt, new.sampling_params, asked and int(asked[1]))
        output = self._advance(scheduled.num_scheduled_tokens, computed)
        self._step = _Step(output, self._book(scheduled.total_num_scheduled_tokens, output))
        return _Step(None)

    def sample_tokens(self, grammar_output, non_block=False):
        return self._step if non_block else self._step.result()

    def _advance(self, counts, computed):
        output = ModelRunnerOutput(list(counts), {name: place for place, name in enumerate(counts)})
        rated = {}
        for place, (name, count) in enumerate(counts.items()):
            sequence = self._sequences[name]
            if computed[name] + count < sequence.length:  # only a chunk of its prompt
                output.sampled_token_ids.append([])
                continue
            token = self._stop_token if sequence.length + 1 == sequence.end else _best(sequence.state)
            params = sequence.params
            if params.prompt_logprobs is not None and sequence.length == len(sequence.prompt):
                output.prompt_logprobs_dict[name] = sequence.prompt_logprobs()
            if params.logprobs is not None or params.logprob_token_ids:
                rated[place] = sequence.candidates(token)
            sequence.length += 1
            sequence.state += token * sequence.length
            output.sampled_token_ids.append([token])
        if rated:
            shape = len(counts), max(len(ids) for ids, _ in rated.values())
            output.logprobs = LogprobsLists(
                np.zeros(shape, int), np.zeros(shape, "f"), np.ones(shape[0], int)
            )
            for place, (ids, values) in rated.items():
                output.logprobs.logprob_token_ids[place, : len(ids)] = ids
                output.logprobs.logprobs[place, : len(ids)] = values
        return output

    def _book(self, tokens, output):
        """Return when the step will end. It begins once the one before it has."""
        card, totals, sequences = self._card, self._totals, len(output.req_ids)
        step_s = card.step_ms / 1e3 + (tokens - sequences) * card.prefill_us / 1e6
        self._free_at = max(self._free_at, time.monotonic()) + step_s
        totals["steps"] += 1
        totals["busy_s"] += step_s
        totals["prefilled"] += tokens - sequences
        totals["generated"] += sum(map(len, output.sampled_token_ids))
        totals["most_sequences"] = max(totals["most_sequences"], sequences)
        return self._free_at

    def _report(self):
        if self._card.report:
            (draft := Path(f"{self._card.report}.new")).write_text(json.dumps(self._totals))
            draft.replace(self._card.report)  # the engine may be killed at any moment
