"""How to launch a server. Each engine fills in the blanks."""

import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from msgspec.structs import replace

from onward._engines.http.counters import MetricNames
from onward._engines.http.streaming import INTERVAL_TOKENS
from onward._engines.http.target import OWN_SERVER_CONCURRENCY
from onward._engines.model_files import inspect_adapter
from onward._engines.servers.flags import Flags, MemoryShare
from onward._engines.servers.installs import KEY_VARIABLE, Package, find_packages, find_python
from onward._engines.servers.traits import Traits, traits_of
from onward._records.errors import OnwardError
from onward._records.remedies import Remedy
from onward._records.requests import Request
from onward._records.settings import Settings

HOST = "127.0.0.1"
SERVED_NAME = "model"  # a path or hub name may hold a colon or a comma, which servers read as syntax
TOOLS = "tools"  # a feature
TOOL_PARSER = "--tool-call-parser"
STREAM_INTERVAL = "--stream-interval"


@dataclass(frozen=True)
class Site:
    """What is known only on the replica's own machine."""

    port: int
    model: str  # a local path, as are the adapters'
    adapters: Mapping[str, str]  # by the name that each is served under


def served_name(adapter: str | None) -> str:
    return f"adapter-{hashlib.sha256(adapter.encode()).hexdigest()[:12]}" if adapter else SERVED_NAME


class Recipe(ABC):
    title: ClassVar[str]
    metrics: ClassVar[MetricNames]
    reserved: ClassVar[Mapping[str, str | None]]  # flags that Onward sets, and its own option for each
    dtypes: ClassVar[tuple[str, ...]] = ("auto", "bfloat16", "float16", "float32")
    batch_flag: ClassVar[str | None] = None  # for the most sequences that it runs at once; the rest queue
    memory_share: ClassVar[MemoryShare | None] = None
    tool_parsers: ClassVar[Mapping[str, str]] = {}  # by the style of the chat template
    adapter_form: ClassVar[str] = "a PEFT folder or hub name"
    key_variable: ClassVar[str] = KEY_VARIABLE
    rank_title: ClassVar[str | None] = None
    reports_prefill: ClassVar[bool] = False

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.task, self.engine = settings.task, settings.engine
        self.flags = Flags(settings.engine.args)

    @abstractmethod
    def command(self, site: Site) -> list[str]:
        """Without the user's flags and the remedies, which follow it."""

    def variables(self) -> Mapping[str, str]:
        """For its environment, unless the user has set them."""
        return {}

    def switch(self, remedy: Remedy) -> list[str]:
        """The flags for a remedy that is on or off. None of them, if the engine has no such thing."""
        return []

    def features_for(self, request: Request) -> set[str]:
        return {TOOLS} if request.tools and self.tool_parsers else set()

    def takes_adapter(self, name: str) -> bool:
        """As it has been launched."""
        return name in self.adapters

    def check_adapter(self, name: str) -> str:
        """Return its digest. Raises OnwardError."""
        return inspect_adapter(name)

    def locate(self) -> str:
        """The program that runs it. Raises OnwardError."""
        return self.package.python

    @functools.cached_property
    def package(self) -> Package:
        python, name = find_python(self.engine.python), self.engine.name
        if package := find_packages(python).get(name):
            return package
        raise OnwardError(
            f"{self.title} is not installed for {python}. Run `pip install {name}`, "
            "or name the environment that has it with --engine-python."
        )

    @functools.cached_property
    def traits(self) -> Traits:
        return traits_of(self.task)

    @property
    def adapters(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, (self.task.adapter, *self.engine.adapters))))

    @property
    def concurrency(self) -> int:
        """A first guess at its batch. Its cache may hold fewer than a high limit would allow."""
        limit = (self.batch_flag and self.flags.number(self.batch_flag)) or OWN_SERVER_CONCURRENCY
        return min(limit, OWN_SERVER_CONCURRENCY)

    @property
    def is_cpu_build(self) -> bool:
        return False

    @property
    def has_stream_interval(self) -> bool:
        return False

    @property
    def stream_interval(self) -> int | None:
        """Parsers of tool calls lose arguments when an event holds many tokens."""
        usable = self.has_stream_interval and not self.tool_parser
        return self.flags.number(STREAM_INTERVAL) or (INTERVAL_TOKENS if usable else None)

    @property
    def tool_parser(self) -> str | None:
        guess = self.tool_parsers.get(self.traits.tool_style or "") if TOOLS in self.engine.features else None
        return self.flags.value(TOOL_PARSER) or guess

    def check(self) -> None:
        if self.task.dtype not in self.dtypes:
            raise OnwardError(
                f"--dtype is {' or '.join(self.dtypes)} for {self.title}, not {self.task.dtype}."
            )
        for flag, option in self.reserved.items():
            if self.flags.has(flag):
                advice = f"Use {option} instead." if option else "Leave it out, or use --engine-command."
                raise OnwardError(f"Onward must control {self.title}'s {flag} itself. {advice}")

    def fitted(self, requests: Sequence[Request]) -> Settings:
        features = set(self.engine.features).union(*map(self.features_for, requests))
        named = dict.fromkeys(request.adapter for request in requests)
        new = [name for name in named if name and not self.takes_adapter(name) and self._is_adapter(name)]
        engine = replace(
            self.engine, features=tuple(sorted(features)), adapters=(*self.engine.adapters, *new)
        )
        return replace(self.settings, engine=engine)

    def argv(self, site: Site) -> list[str]:
        flags, remedies = self.flags, self.engine.remedies
        if self.memory_share and self._share_flag(remedies):
            flags = flags.without(self.memory_share.flag)
        switches = [flag for remedy in dict.fromkeys(remedies) for flag in self._new_switch(remedy)]
        # A user's flag may be one that takes any number of values, so only flags come after it.
        return [*self.command(site), *flags.words, *switches, *self._share_flag(remedies)]

    def next_flag(self, remedy: Remedy) -> str | None:
        remedies = self.engine.remedies
        if (share := self._share_flag([*remedies, remedy])) != self._share_flag(remedies):
            return " ".join(share) or None
        return None if remedy in remedies else " ".join(self._new_switch(remedy)) or None

    def unless_given(self, flag: str, value: object) -> list[str]:
        return [] if value is None or self.flags.has(flag) else [flag, str(value)]

    def _new_switch(self, remedy: Remedy) -> list[str]:
        return [flag for flag in self.switch(remedy) if not self.flags.has(flag)]

    def _share_flag(self, remedies: Sequence[Remedy]) -> list[str]:
        if self.memory_share and (share := self.memory_share.after(remedies, self.flags)) is not None:
            return [self.memory_share.flag, f"{share:g}"]
        return []

    def _is_adapter(self, name: str) -> bool:
        """One that is not would keep the server from starting, when it should cost only its own rows."""
        try:
            self.check_adapter(name)
        except OnwardError:
            return False
        return True
