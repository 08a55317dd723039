"""The servers by name, and the target that the HTTP client gets for each."""

import secrets

import msgspec
from msgspec.structs import replace

from onward._engines.http.target import Target, free_port
from onward._engines.interface import Command
from onward._engines.servers.dialect import ServerDialect
from onward._engines.servers.llamacpp import LlamacppDialect, LlamacppRecipe
from onward._engines.servers.lmdeploy import LmdeployDialect, LmdeployRecipe
from onward._engines.servers.recipe import HOST, Recipe
from onward._engines.servers.sglang import SglangDialect, SglangRecipe
from onward._engines.servers.vllm import VllmDialect, VllmRecipe
from onward._records.interpreter import python_running
from onward._records.requests import Sampling
from onward._records.settings import Settings

SERVERS: dict[str, tuple[type[Recipe], type[ServerDialect]]] = {
    "vllm": (VllmRecipe, VllmDialect),
    "lmdeploy": (LmdeployRecipe, LmdeployDialect),
    "sglang": (SglangRecipe, SglangDialect),
    "llamacpp": (LlamacppRecipe, LlamacppDialect),
}


def recipe_for(settings: Settings) -> Recipe:
    return SERVERS[settings.engine.name][0](settings)


def dialect_for(settings: Settings) -> ServerDialect:
    return SERVERS[settings.engine.name][1](recipe_for(settings))


def server_target(settings: Settings) -> Target:
    dialect, port, key = dialect_for(settings), free_port(), secrets.token_hex(24)
    recipe = dialect.recipe
    task = replace(settings.task, prompt=None, system=None, sampling=Sampling())  # too long for an argument
    order = msgspec.json.encode(Settings(task=task, engine=settings.engine)).decode()
    argv = [*python_running("onward._engines.servers.launcher"), order, str(port)]
    return Target(
        url=f"http://{HOST}:{port}",
        key=key,
        dialect=dialect,
        description=recipe.title,
        concurrency=recipe.concurrency,
        command=Command(argv, env={recipe.key_variable: key}, secrets=(key,)),
        queues=recipe.batch_flag is not None,
        metrics=recipe.metrics,
        stream_interval=recipe.stream_interval,
        rank_title=recipe.rank_title,
        ranks=settings.engine.tp,
        reports_prefill=recipe.reports_prefill,
        prefills_slowly=recipe.is_cpu_build,
    )
