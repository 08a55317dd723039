"""Keeps keys out of all that is stored or shown: settings, logs, evidence and error messages."""

import os
import re
from collections.abc import Iterable
from urllib.parse import unquote

import msgspec

from onward._protocol.settings import Settings

HIDDEN = "<hidden>"

_SHORTEST_SECRET = 6  # hiding a shorter value, such as "1" or "EMPTY", would shred ordinary text
_SECRET_VARIABLE = re.compile(r"(^|_)(KEY|APIKEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?)(_|$)", re.I)
_LABELLED = re.compile(
    r"""(?ix)
    ( (?: (?:api|access|secret)[-_]?keys? | (?:hf|auth|access|api)[-_]token | password | secret )
        ["']? \s* [=:] \s* \[? ["']?
    | -- (?: [a-z-]{0,20} (?:api[-_]?keys?|password|secret) | (?:(?:hf|auth|access|api)[-_])? (?:token|key) )
        [=\s]+ ["']?
    | [?&] (?:key|token|sig|signature) =
    | \bBearer \s+
    )
    ( [^\s"'&,\[\]<][^\s"'&,\]]* )"""
)
_URL_LOGIN = re.compile(r"(://)([^/\s\"']+)(?=@)")  # a key may be given as the user, and may hold an @
_TYPED_LOGIN = re.compile(r"://(\S+)@")  # what a user types may hold even a slash
_WELL_KNOWN = re.compile(r"\b(?:sk-[\w-]{16,}|hf_[A-Za-z0-9]{20,}|gh[pousr]_\w{20,}|AKIA[A-Z0-9]{16})")


def secrets_in(settings: Settings) -> set[str]:
    engine = settings.engine
    given = " ".join((engine.name, *engine.more_urls, engine.command or "", *engine.args))
    labelled = {match[2] for match in _LABELLED.finditer(given)}
    for login in _TYPED_LOGIN.findall(given):
        user, _, password = login.partition(":")
        labelled |= {login, password or user, unquote(password or user)}
    return labelled | _secret_values(re.findall(r"(\w+)=(\S+)", given))


def _secret_values(variables: Iterable[tuple[str, str]]) -> set[str]:
    return {value for name, value in variables if _SECRET_VARIABLE.search(name)}


class Redactor:
    """Knows the secrets in this environment, those that it is told, and the usual shapes of others."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._values: list[str] = []
        self.add({*secrets, *_secret_values(os.environ.items())})

    def add(self, secrets: Iterable[str]) -> None:
        new = (secret.strip() for secret in secrets if len(secret.strip()) >= _SHORTEST_SECRET)
        self._values = sorted({*self._values, *new}, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, HIDDEN)
        for pattern in (_LABELLED, _URL_LOGIN):
            text = pattern.sub(rf"\1{HIDDEN}", text)
        return _WELL_KNOWN.sub(HIDDEN, text)


def without_secrets(settings: Settings) -> Settings:
    redact, engine = Redactor(secrets_in(settings)), settings.engine
    engine = msgspec.structs.replace(
        engine,
        name=redact(engine.name),
        more_urls=tuple(map(redact, engine.more_urls)),
        command=engine.command and redact(engine.command),
        args=tuple(map(redact, engine.args)),
    )
    return msgspec.structs.replace(settings, engine=engine)
