import pytest

from onward._diagnosis.secrets import Redactor
from onward._supervisor.log import EngineLog


@pytest.mark.parametrize(
    "text",
    [
        "serve --api-key s3cr3t --port 1",
        "serve --hf-token=s3cr3t",
        "Namespace(api_key=['s3cr3t'], max_tokens=5)",
        '{"access_token": "s3cr3t"}',
        "Authorization: Bearer s3cr3t",
        "https://me:s3cr3t@host/v1",
        "GET /v1/models?key=s3cr3t&x=1",
        "using sk-s3cr3t0123456789abcdef",
    ],
)
def test_secrets_of_the_usual_shapes_are_hidden_once(text):
    hidden = Redactor()(text)
    assert "s3cr3t" not in hidden and Redactor()(hidden) == hidden


def test_ordinary_text_is_left_alone(monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "enabled")
    monkeypatch.setenv("OPENAI_API_KEY", "EMPTY")
    text = (
        "EMPTY cache enabled: --max-tokens 5 --tokenizer x eos_token=2 http://127.0.0.1:80/v1 KeyError: 'a'"
    )
    assert Redactor()(text) == text


def test_a_secret_that_is_written_in_two_pieces_is_still_hidden(tmp_path):
    log = EngineLog(tmp_path, Redactor(["open-sesame"]))
    seen = ""
    for piece in ("a line\nthe word is open-", "sesame\nno end"):
        with log.path.open("a") as file:
            file.write(piece)
        seen += log.read_new()
    assert seen + log.read_new(last=True) == "a line\nthe word is <hidden>\nno end" == log.tail()
