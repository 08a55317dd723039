"""Stands in for `sgl_kernel`, SGLang's compiled kernels. All else is SGLang's own, down to the model.

Version 1.0.1 has plain torch for nearly all that a Llama needs, but imports the kernels regardless.
"""

import sys
from types import ModuleType

import torch


def install():
    """Must run in the server and in its workers, before SGLang is imported."""
    sys.modules["sgl_kernel"] = _Kernels("sgl_kernel")
    torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", _noise, mutates_args=())
    # Its LoRA layers pin memory whatever the device, and that takes a GPU.
    torch.tensor, torch.zeros = _unpinned(torch.tensor), _unpinned(torch.zeros)
    torch.Tensor.pin_memory = torch.Tensor.clone


class _Kernels(ModuleType):
    """Any kernel can be imported, but to call one is an error."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*_, **__):
            raise NotImplementedError(f"sgl_kernel.{name} has no stand-in")

        return missing


def _noise(seeds: torch.Tensor, positions: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """For seeded sampling. Any 32 random bits will do, if only the seed and the position decide them."""
    places = zip(seeds.tolist(), positions.tolist(), strict=True)
    sources = [torch.Generator().manual_seed(hash(place)) for place in places]
    return torch.stack([torch.randint(2**32, tokens.shape, generator=source) for source in sources])


def _unpinned(make):
    return lambda *args, pin_memory=False, **options: make(*args, **options)
