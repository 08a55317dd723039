"""A run that tells the outside world how it is going: `--metrics-port` and `--notify`."""

import contextlib
from collections.abc import Iterator

from onward._data.inputs.formats import short_name
from onward._job.options import Options
from onward._job.plan import Plan
from onward._job.recorder import Notice, Notify
from onward._job.run import Run
from onward._protocol.status import JobState, Status
from onward._views.metrics import serve_metrics
from onward._views.summary import outcome_lines
from onward._views.webhook import Webhook

_LAST_POST_S = 1.0  # an interrupted job has promised to be gone in 5


@contextlib.contextmanager
def run_with_outlets(plan: Plan, options: Options, notify: Notify, *, began_at: float) -> Iterator[Run]:
    """The caller waits for the run to end before it leaves the block."""
    webhook = None if options.notify is None else Webhook(options.notify)
    title = f"Onward: {short_name(plan.folder.path)}"

    def tell(notice: Notice) -> None:
        notify(notice)
        if webhook and not notice.routine:
            webhook.post(title, notice.text)

    with serve_metrics(options.metrics_port) as metrics:
        job = Run(plan, tell, began_at=began_at)
        if metrics:
            metrics.status = lambda: job.status
            notify(Notice(f"Metrics: {metrics.url}", routine=True))
        try:
            yield job
        finally:
            if webhook:
                _post_end(webhook, title, job.status)


def _post_end(webhook: Webhook, title: str, status: Status) -> None:
    webhook.post(title, "\n".join(filter(None, (*outcome_lines(status), status.reason))))
    if status.state is JobState.INTERRUPTED:
        webhook.close(_LAST_POST_S)
    else:
        webhook.close()
