"""OpenCompass's summary of the results files."""

import copy
from typing import Any

from opencompass.registry import build_from_cfg
from opencompass.summarizers import DefaultSummarizer
from opencompass.summarizers.default import model_abbr_from_cfg_used_in_summarizer
from opencompass.utils import model_abbr_from_cfg

from . import configuration
from .rows import Json

_NOT_MEANS = ("std", "sum", "harmonic_mean", "transforms")


def write(stamp: str) -> Json:
    """Return the figures in it, each benchmark's headline metric first."""
    config = configuration.current.config
    settings = dict(config.get("summarizer") or {})
    groups = settings.get("summary_groups") or []
    reader = DefaultSummarizer(config, summary_groups=copy.deepcopy(groups))
    _, scores, metrics, _ = reader._calculate_group_metrics(*reader._pick_up_results())
    settings["type"] = settings.get("type") or DefaultSummarizer
    build_from_cfg(settings | {"config": config}).summarize(time_str=stamp)
    return {
        "scores": {
            model_abbr_from_cfg(model): {
                name: {metric: own[metric] for metric in metrics[name] if metric in own}
                for name, own in scores[model_abbr_from_cfg_used_in_summarizer(model)].items()
            }
            for model in config["models"]
        },
        "groups": {group["name"]: _group(group) for group in groups},
    }


def _group(group: Any) -> Json:
    members = [each if isinstance(each, str) else each[0] for each in group["subsets"]]
    is_plain = members == list(group["subsets"]) and not any(map(group.get, _NOT_MEANS))
    weights = group.get("weights") or {}
    return {"weights": {member: weights.get(member, 1) for member in members}, "is_mean": is_plain}
