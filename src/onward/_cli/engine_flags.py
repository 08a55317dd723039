"""The flags that choose an engine and load a model, for each command that takes them."""

from typing import Annotated

from typer import Option

Adapter = Annotated[str | None, Option(metavar="PATH", help="A PEFT LoRA adapter.")]
Dtype = Annotated[str, Option(metavar="TYPE", help="auto, float32, bfloat16 or float16.")]
MaxModelLen = Annotated[int | None, Option(metavar="N", help="The context. [default: the model's]")]
EnginePython = Annotated[
    str | None, Option(metavar="PATH", help="The Python of the engine's own environment.")
]
EngineArg = Annotated[list[str] | None, Option(metavar="ARG", help="A flag for the engine. Repeatable.")]
EngineCommand = Annotated[
    str | None, Option(metavar='"CMD {port}"', help="Start and supervise an OpenAI-compatible server.")
]
Engines = Annotated[
    list[str] | None,
    Option(
        metavar="E",
        help="auto (the default), torch, vllm, lmdeploy, sglang, llamacpp, sim, or a URL that ends in /v1. "
        "URLs are repeatable.",
    ),
]
Replicas = Annotated[
    int | None, Option(metavar="N", help="Copies of the engine. [default: as many as the GPUs hold]")
]
Ray = Annotated[
    str | None, Option(metavar="ADDRESS", help="Place replicas on Ray: HOST:PORT, auto or local.")
]
Ranks = Annotated[
    int | None, Option(metavar="N", help="GPUs to split the model over. [default: the fewest that hold it]")
]
