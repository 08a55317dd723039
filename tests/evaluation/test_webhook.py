import pytest

from onward._protocol.errors import UsageError
from onward._views.webhook import Webhook, style_of
from tests.evaluation.hooks import receiver

LARK = "/open-apis/bot/v2/hook/s3cret"


def posted(url, *messages, style=None, limit_s=30):
    webhook = Webhook(url, style)
    for message in messages:
        webhook.post(*message)
    webhook.close(limit_s)


def test_lark_gets_plain_and_titled_messages_in_order():
    with receiver(LARK) as (url, bodies):
        posted(url, ("", "began"), ("Done", "完成"))
    page = {"title": "Done", "content": [[{"tag": "text", "text": "完成"}]]}
    assert bodies == [
        {"msg_type": "text", "content": {"text": "began"}},
        {"msg_type": "post", "content": {"post": {"zh_cn": page}}},
    ]


@pytest.mark.parametrize(
    ("style", "body"),
    [(None, {"title": "Done", "text": "<!channel>"}), ("slack", {"text": "*Done*\n&lt;!channel&gt;"})],
)
def test_other_styles(style, body):
    with receiver() as (url, bodies):
        posted(url, ("Done", "<!channel>"), style=style)
    assert bodies == [body]


def test_the_address_chooses_the_style():
    urls = [
        f"https://open.feishu.cn{LARK}",
        "https://hooks.slack.com/services/x",
        "https://example.org/slack",
    ]
    assert list(map(style_of, urls)) == ["lark", "slack", "json"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [({"status": 500}, "HTTP 500"), ({"reply": b'{"code": 19001}'}, "19001"), ({"hangs": True}, "in time")],
)
def test_a_fault_costs_one_warning_without_the_address(capsys, fault, cause):
    with receiver(LARK, **fault) as (url, _):
        posted(url, ("a", "b"), ("c", "d"), limit_s=0.2 if "hangs" in fault else 30)
    (warning,) = capsys.readouterr().err.splitlines()
    assert cause in warning
    assert "s3cret" not in warning


def test_a_dead_address_is_only_a_warning(capsys):
    with receiver() as (url, _):
        pass
    posted(url, ("a", "b"))
    assert "Connection refused" in capsys.readouterr().err


@pytest.mark.parametrize("url", ["", "s3cret", "file:///s3cret", "http://[s3cret"])
def test_a_malformed_address_is_refused_at_once(url):
    with pytest.raises(UsageError, match="must be a URL") as refusal:
        Webhook(url)
    assert "s3cret" not in str(refusal.value)
