"""The original's scores: ROUGE over jieba's words, and BLEU-4 over characters."""

import importlib
import logging
from importlib.util import find_spec

from onward._protocol.errors import OnwardError

_PACKAGES = ("jieba", "nltk", "rouge_chinese")
_NAMES = ("bleu-4", "rouge-1", "rouge-2", "rouge-l")


class Scores:
    """Made before the job starts, so that a missing package costs no GPU time."""

    def __init__(self) -> None:
        if missing := " ".join(package for package in _PACKAGES if find_spec(package) is None):
            raise OnwardError(
                f"--matrix_save_name needs packages that are missing. Run: pip install {missing}"
            )
        self._jieba = importlib.import_module("jieba")
        self._jieba.setLogLevel(logging.CRITICAL)
        self._bleu = importlib.import_module("nltk.translate.bleu_score")
        self._rouge = importlib.import_module("rouge_chinese").Rouge()
        self._totals = dict.fromkeys(_NAMES, 0.0)
        self._rows = 0

    def add(self, predict: str, label: str) -> None:
        smoothing = self._bleu.SmoothingFunction().method3
        shares = {
            "bleu-4": self._bleu.sentence_bleu([list(label)], list(predict), smoothing_function=smoothing)
        }
        texts = [" ".join(self._jieba.cut(text)) for text in (predict, label)]
        if all(text.strip() for text in texts):
            shares |= {name: score["f"] for name, score in self._rouge.get_scores(*texts)[0].items()}
        for name, share in shares.items():
            self._totals[name] += round(100 * share, 4)
        self._rows += 1

    def means(self) -> dict[str, float]:
        return {name: total / max(1, self._rows) for name, total in self._totals.items()}
