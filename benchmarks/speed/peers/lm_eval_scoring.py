"""The part of lm-evaluation-harness that scores a multiple-choice task, on transformers or on vLLM."""

import os
import sys

from errand import Errand


def load(errand):
    if "harness_folder" not in errand.setting:
        from lm_eval.models.huggingface import HFLM

        return HFLM(errand.model, device=errand.device, dtype=errand.dtype, **errand.setting)
    sys.path.append(errand.setting.pop("harness_folder"))  # this is vLLM's environment, which lacks it
    from lm_eval.models.vllm_causallms import VLLM

    return VLLM(errand.model, dtype=errand.dtype, **errand.setting)


def score(harness, rows):
    from lm_eval.api.instance import Instance

    pairs = [(row["prompt"], continuation) for row in rows for continuation in row["continuations"]]
    requests = [Instance("loglikelihood", {}, pair, number) for number, pair in enumerate(pairs)]
    scores = iter(harness.loglikelihood(requests, disable_tqdm=True))
    return [[next(scores)[0] for _ in row["continuations"]] for row in rows]


def main():
    errand = Errand()
    harness, rows = load(errand), errand.rows()
    score(harness, [{"prompt": "to warm", "continuations": [" up"]}])
    with errand.at_work():
        answers = score(harness, rows)
    errand.report(answers)
    os._exit(0)  # under the harness, vLLM can abort as the interpreter ends


if __name__ == "__main__":  # vLLM spawns its workers
    main()
