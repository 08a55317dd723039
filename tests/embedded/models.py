"""Tiny random-weight models and adapters, for the tests of any package."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from onward._engines.servers.fetching import fetch_model
from onward._protocol.settings import Task

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GPT2 = "openai-community/gpt2"

TINY = {
    "vocab_size": 49152,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
    "tie_word_embeddings": False,
    "initializer_range": 0.2,  # at the usual 0.02, attention is flat and its mistakes do not show
}


def located(name):
    """The model's folder, which loads without asking the hub. It is fetched if need be."""
    return fetch_model(Task(model=str(name)))


def load_model(name, **options):
    has_vision = hasattr(AutoConfig.from_pretrained(located(name)), "vision_config")
    auto = AutoModelForImageTextToText if has_vision else AutoModelForCausalLM
    return auto.from_pretrained(located(name), dtype=torch.float32, **options)


def tiny_model(folder, model_type, *, seed=0, tokenizer=None, **config):
    """Save a model of this architecture with SmolLM2's tokenizer and chat template; return its folder."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **(TINY | config)))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # they start at 0, which would hide one that is added twice
            parameter.data.normal_(std=0.1)
        elif "norm" in name:  # all alike, one could stand in for another
            parameter.data += 0.1 * torch.sin(torch.arange(parameter.numel()) + len(name)).view_as(parameter)
    model.save_pretrained(folder)
    (tokenizer or AutoTokenizer.from_pretrained(located(SMOLLM))).save_pretrained(folder)
    return Path(folder)


def tiny_llama(folder, *, seed=0, **config):
    """It has 4 heads and 2 key-value heads, so it splits over 2 ranks."""
    return tiny_model(folder, "llama", seed=seed, **config)


def lora_adapter(folder, model, *, seed=0, strength=0.05, **config):
    """Save a LoRA adapter that changes the answers of `model` (a folder or hub name); return its folder."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    config = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"} | config
    adapted = get_peft_model(load_model(model), LoraConfig(**config))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += strength * torch.randn_like(parameter)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return Path(folder)
