"""What a release of LMDeploy can do."""

import functools
from dataclasses import dataclass

from onward._engines.servers.installs import Package, output_of
from onward._engines.servers.release import CHAT_ROUTE, Release, fields_of, flags_in, parsers_in
from onward._protocol.errors import OnwardError

_MATCH_TEMPLATE = """
import sys
sys.path[:] = filter(None, sys.path)
from lmdeploy.model import MODELS
own = {name: kind for name, kind in MODELS.module_dict.items() if name != "hf"}
print("\\nmatches", any(kind.match(sys.argv[1]) for kind in own.values()))
"""


@dataclass(frozen=True, kw_only=True)
class LmdeployRelease(Release):
    reads_model_template: bool  # older ones know only their own, which they choose by the model's path
    turbomind_has_schemas: bool
    can_require_tool: bool  # older ones take `tool_choice`, and leave the model free
    misreads_schemas: bool  # its PyTorch engine dies of one that has the word "schema" anywhere in it


@functools.cache
def read_release(package: Package) -> LmdeployRelease:
    models, templates = package.source("serve/openai/protocol.py"), package.source("model.py")
    return LmdeployRelease(
        version=package.version,
        flags=flags_in(package.source("cli/utils.py", "cli/serve.py")),
        routes={
            CHAT_ROUTE: fields_of(models, "ChatCompletionRequest"),
            "/generate": fields_of(models, "GenerateReqInput"),
        },
        tool_parsers=parsers_in(package.source("serve/*/tool_parser/*.py")),
        reasoning_parsers=parsers_in(package.source("serve/*/reasoning_parser/*.py")),
        reads_model_template=not templates or "class HFChatTemplate" in templates,
        turbomind_has_schemas="only pytorch backend can use response_format"
        not in package.source("serve/openai/api_server.py"),
        can_require_tool=not models or "required_tool_choice" in package.source("serve/parsers/*.py"),
        misreads_schemas="for key in ['json_schema', 'schema']"
        in package.source("pytorch/engine/logits_process.py")
        and "serialize_by_alias" not in models,
    )


def has_template_for(package: Package, model: str) -> bool:
    """Its rules are code, so this imports it, which takes seconds. If that fails, nothing is ruled out."""
    try:
        return "\nmatches False" not in output_of([package.python, "-c", _MATCH_TEMPLATE, model])
    except OnwardError:
        return True
