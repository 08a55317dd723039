"""On every engine, a model's thinking is kept apart from its answer, or is switched off."""

import pytest
from msgspec.structs import replace

import onward
from onward._job.job import Job
from onward._preflight.checks import plan_rows
from onward._protocol.options import Options
from onward._protocol.requests import Request, Sampling
from onward._protocol.rows import InputRow
from tests.embedded.models import SMOLLM, located
from tests.engines import checkpoints
from tests.engines.installs import loopback_only
from tests.engines.reference import Reference
from tests.engines.subjects import SUBJECTS

pytestmark = pytest.mark.timeout(600)

QUESTION = "Tell me about Paris in three short sentences"
OFF = {"enable_thinking": False}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoints.thinker(located(SMOLLM), tmp_path_factory.mktemp("thinker") / "model")


@pytest.fixture(scope="module")
def reference(model):
    return Reference(model)


@pytest.mark.parametrize("subject", SUBJECTS, ids=lambda subject: subject.name)
def test_thinking(subject, model, reference, tmp_path, monkeypatch):
    if "own chat template" in subject.quirks:
        pytest.skip("it never reads the template that makes this model think")
    prompt = reference.chat(QUESTION)
    enough = reference.tokens(prompt, 60).index(reference.encode("</think>")[0]) + 4
    thinking, answer = reference.text(prompt, enough).split("</think>")
    assert thinking.strip() and answer.strip()
    settings = [{"max_tokens": enough}, {"max_tokens": 3}, {"max_tokens": 3, "chat_template_kwargs": OFF}]
    if subject.engine == "llamacpp":
        model = checkpoints.model_as_gguf(model, tmp_path / "model.gguf")
    for name, value in subject.env.items():
        monkeypatch.setenv(name, value)
    with loopback_only():
        rows = [{"prompt": QUESTION, "params": params} for params in settings]
        whole, cut, direct = onward.run(rows, job=tmp_path / "job", **subject.all_options(model))
    (tmp_path / "model.gguf").unlink(missing_ok=True)

    assert (whole.reasoning, whole.response.strip(), whole.completion_tokens) == (
        thinking.strip(),
        answer.strip(),
        enough,
    )
    assert (cut.reasoning, cut.response) == (reference.text(prompt, 3).strip(), "")
    assert onward.Job(tmp_path / "job").status()["cut_off_thinking"] == 1
    if "no thinking" in subject.lacks:
        assert "chat_template_kwargs" in direct.error["message"]
    else:
        assert (direct.reasoning, direct.response) == (
            None,
            reference.text(reference.chat(QUESTION, **OFF), 3),
        )


@pytest.mark.parametrize(
    "subject",
    [each for each in SUBJECTS if "starts again" not in each.quirks],
    ids=lambda subject: subject.name,
)
def test_thinking_is_kept_apart_wherever_an_answer_is_continued(
    subject, model, reference, tmp_path, monkeypatch
):
    prompt = reference.chat(QUESTION)
    tokens = reference.tokens(prompt, 60)
    tokens = tokens[: tokens.index(reference.encode("</think>")[0]) + 6]
    text = reference.text(prompt, len(tokens))
    thinking, answer = text.split("</think>")
    stop = answer[-10:]
    assert text.index(stop) == len(text) - len(stop)
    if subject.engine == "llamacpp":
        model = checkpoints.model_as_gguf(model, tmp_path / "model.gguf")
    for name, value in subject.env.items():
        monkeypatch.setenv(name, value)
    request = Request(row=0, prompt=QUESTION, chat=True, sampling=Sampling(max_tokens=1000, stop=(stop,)))
    plan = plan_rows([QUESTION], Options(job=tmp_path / "job", **subject.all_options(model)))
    cuts = [replace(request, row=row, partial=(tuple(tokens[:row]),)) for row in range(len(tokens) - 3)]
    with loopback_only():
        job = Job(plan, print)
        job.submit([InputRow(each.row, each.row + 1 << 16, b"{}", "", each) for each in cuts])
        outcomes = [future.result() for future in job.futures(range(len(cuts)))]
        job.stop()
    (tmp_path / "model.gguf").unlink(missing_ok=True)
    assert outcomes == [outcomes[0]] * len(cuts)
    (choice,) = outcomes[0].choices
    assert (choice.reasoning, choice.text.strip()) == (thinking.strip(), answer[:-10].strip())
