"""A job's status for Prometheus. The names are promised to users: add to them, and rename nothing."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from onward._protocol.results import ErrorCode
from onward._protocol.status import ReplicaState, Status
from onward._views.summary import time_spent


class Metrics(Collector):
    """It listens before the job begins, so that a port which is taken costs nothing."""

    def __init__(self) -> None:
        self.url = ""
        self.status: Callable[[], Status] | None = None

    def collect(self) -> Iterator[Metric]:
        if self.status:
            status = self.status()
            yield from _of_rows(status)
            yield from _of_replicas(status)


def _of_rows(status: Status) -> Iterator[Metric]:
    rows, rates = status.rows, status.rates
    states = {"ok": rows.ok, "error": rows.error, "pending": rows.pending}
    errors = {code.value: status.errors.get(code.value, 0) for code in ErrorCode}
    yield _gauges("onward_rows", "Rows, by how they have ended.", "status", states)
    yield _gauges("onward_error_rows", "Rows that ended as errors.", "code", errors)
    yield GaugeMetricFamily("onward_cut_off_rows", "Answers that reached their token limit.", status.cut_off)
    yield GaugeMetricFamily("onward_looping_rows", "Those of them that repeat themselves.", status.looping)
    yield GaugeMetricFamily("onward_rows_per_second", "Over the last minute.", rates.rows_per_s)
    yield GaugeMetricFamily("onward_tokens_per_second", "Over the last minute.", rates.tokens_per_s)
    yield GaugeMetricFamily("onward_remaining_seconds", "At that pace, once there is one.", rates.left_s)
    yield _gauges("onward_time_seconds", "Where the time of all runs went.", "use", time_spent(status.time))


def _of_replicas(status: Status) -> Iterator[Metric]:
    incidents = CounterMetricFamily("onward_incidents", "Over all runs.", labels=["kind", "cause"])
    for labels, count in Counter((one.kind.value, one.cause) for one in status.incidents).items():
        incidents.add_metric(labels, count)
    yield incidents
    states = Counter(replica.state for replica in status.replicas)
    in_flight = {replica.name: replica.in_flight for replica in status.replicas}
    silent_s = {replica.name: replica.silent_s for replica in status.replicas}
    yield _gauges("onward_replicas", "By state.", "state", {one.value: states[one] for one in ReplicaState})
    yield _gauges("onward_replica_rows_in_flight", "Sent, and not yet finished.", "replica", in_flight)
    yield _gauges("onward_replica_silent_seconds", "With rows in flight, and no output.", "replica", silent_s)


def _gauges(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
