"""vllm-infer against the real LLaMA-Factory. Run install.sh first."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from onward._frontends.llamafactory.flags import Flags
from onward._frontends.llamafactory.prompts import read_examples, rows_of, sampling_for
from onward._frontends.llamafactory.tally import Tally
from onward._frontends.llamafactory.templates import TEMPLATES
from onward._frontends.llamafactory.tokenizing import encoder_for
from onward._frontends.scripts.images import open_picture
from tests.embedded.models import GPT2, SMOLLM, located
from tests.llamafactory.samples import DATASETS, write_datasets

ROOT = Path(__file__).parents[3]
ENVIRONMENT = ROOT / ".engines/llamafactory/bin"  # made by install.sh
DEMOS = ROOT.parent / "shared/data/llamafactory"
TEXT_SETS = "plain,columns,preferences,chats,openai"
SPECIAL_TOKENS = [
    *("<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<start_of_turn>", "<end_of_turn>", "[INST]"),
    *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>", "[/INST]"),
    *("<|vision_start|>", "<|image_pad|>", "<|vision_end|>"),
]

pytestmark = pytest.mark.timeout(900)

# A tokenizer, a folder of data sets, and flags.
CASES = {
    f"{template}-{tokenizer}": (tokenizer, "samples", {"template": template, "dataset": TEXT_SETS})
    for template in TEMPLATES
    for tokenizer in ("smollm", "gpt2", "pieces")
}
CASES |= {
    f"{template}-demos": (
        "smollm",
        "demos",
        {"template": template, "dataset": "identity,alpaca_en_demo,alpaca_zh_demo,glaive_toolcall_en_demo"},
    )
    for template in TEMPLATES
}
CASES |= {
    "cut": ("smollm", "samples", {"template": "qwen", "dataset": TEXT_SETS, "cutoff_len": 120}),
    "no-thinking": (
        "smollm",
        "samples",
        {"template": "qwen3", "dataset": TEXT_SETS, "enable_thinking": False},
    ),
    "other-system": (
        "pieces",
        "samples",
        {"template": "llama2", "dataset": TEXT_SETS, "default_system": "Hm."},
    ),
    "no-system": ("smollm", "samples", {"template": "qwen", "dataset": TEXT_SETS, "default_system": ""}),
    "images": ("pieces", "samples", {"template": "qwen2_vl", "dataset": "pictures"}),
    "images-demos": ("pieces", "demos", {"template": "qwen2_vl", "dataset": "mllm_demo"}),
}


def sentencepiece_like(folder):
    """It marks the start of each text with a space, so that it matters where a template is split."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    texts = [repr(DATASETS), repr(TEMPLATES), "".join(map(chr, range(9, 127)))]
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=900, special_tokens=SPECIAL_TOKENS))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>").save_pretrained(
        folder
    )
    return str(folder)


def ask_original(cases, folder):
    (folder / "cases.json").write_text(json.dumps(cases))
    script = Path(__file__).with_name("original.py")
    done = subprocess.run(
        [ENVIRONMENT / "python", script, "cases.json", "out.json"], cwd=folder, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    return json.loads((folder / "out.json").read_text())


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """Each case's flags, and what the original makes of them."""
    folder = tmp_path_factory.mktemp("original")
    tokenizers = {
        "smollm": located(SMOLLM),
        "gpt2": located(GPT2),
        "pieces": sentencepiece_like(folder / "pieces"),
    }
    folders = {"samples": write_datasets(folder / "data"), "demos": DEMOS}
    flags = {
        name: {"model_name_or_path": tokenizers[tokenizer], "dataset_dir": str(folders[data]), **rest}
        for name, (tokenizer, data, rest) in CASES.items()
        if folders[data].exists()
    }
    return dict(
        zip(flags, zip(flags.values(), ask_original(list(flags.values()), folder), strict=True), strict=True)
    )


def described(row):
    pictures = [open_picture(image.source) for image in row.work.images]
    images = [[*picture.size, int(np.asarray(picture).sum())] for picture in pictures]
    return {"ids": list(row.work.prompt_ids), "prompt": row.prompt, "label": row.label, "images": images}


@pytest.mark.parametrize("name", CASES)
def test_token_ids_prompts_labels_and_images_equal_the_originals(answers, name):
    if name not in answers:
        pytest.skip("needs LLaMA-Factory's demo data sets")
    flags, expected = Flags(**answers[name][0]), answers[name][1]
    encoder, tally = encoder_for(flags, "torch", lambda text: None), Tally()
    rows = rows_of(read_examples(flags, tally), encoder, sampling_for(flags), flags, tally)
    assert expected["rows"]
    assert [described(row) for row in rows] == expected["rows"]
    # The original also stops at tokens that it has just invented, which no model can write.
    assert set(encoder.stop_token_ids) == {t for t in expected["stop"] if t < encoder.tokenizer.vocab_size}


def vllm_infer(folder, *flags):
    command = [ENVIRONMENT / "onward", "vllm-infer", located(SMOLLM), "--engine", "sim", *flags]
    return subprocess.run(
        [*command, "--dataset_dir", folder / "data"], cwd=folder, capture_output=True, text=True
    )


def test_other_templates_come_from_the_installed_package_and_scores_equal_its_own(tmp_path):
    data = write_datasets(tmp_path / "data")
    case = {"template": "glm4", "dataset": "plain,columns"}
    done = vllm_infer(tmp_path, *(f"--{k}={v}" for k, v in case.items()), "--matrix_save_name=metrics.json")
    assert done.returncode == 0, done.stderr
    case |= {"model_name_or_path": located(SMOLLM), "dataset_dir": str(data)}
    expected, scores = ask_original([case, "generated_predictions.jsonl"], tmp_path)

    lines = map(json.loads, (tmp_path / "generated_predictions.jsonl").read_text().splitlines())
    assert [(x["prompt"], x["label"]) for x in lines] == [(x["prompt"], x["label"]) for x in expected["rows"]]
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    speed = ["model_preparation_time", "runtime", "samples_per_second", "steps_per_second"]
    assert list(metrics) == [f"predict_{name}" for name in (*sorted(scores), *speed)]
    assert {name: metrics[f"predict_{name}"] for name in scores} == pytest.approx(scores)


def test_scores_equal_the_originals_on_text_that_overlaps(tmp_path):
    pairs = [
        ("the cat sat on a mat", "the cat is on the mat\n"),
        ("今天天气很好。", "今天的天气不错。"),
        (" ", "a"),
        ("a", ""),
    ]
    (tmp_path / "lines.jsonl").write_text(
        "".join(json.dumps({"predict": p, "label": x}) + "\n" for p, x in pairs)
    )
    (expected,) = ask_original(["lines.jsonl"], tmp_path)
    ours = (
        "import json; from onward._frontends.llamafactory.metrics import Scores; scores = Scores()\n"
        f"for pair in {pairs!r}: scores.add(*pair)\nprint(json.dumps(scores.means()))"
    )
    assert json.loads(subprocess.check_output([ENVIRONMENT / "python", "-c", ours])) == pytest.approx(
        expected
    )
    assert min(expected.values()) > 0
