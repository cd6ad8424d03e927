"""`/metrics`, in Prometheus's text format. Every figure is read from the views at each scrape."""

from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from ...events.transport.connection import Link
from ...events.transport.streams import log_head
from ...projections.views.records import NodeRecord, QueueRecord
from ...projections.views.totals import WAIT_BOUNDS_S, Total, parsed
from ..access.health import leader_of, unread_messages
from ..access.history.consumer_groups import consumer_reports
from ..access.views import Views
from .folded import FoldedViews
from .source import ExportSource, Source

_QUOTA_GAUGES = {
    "nominal": "A queue's own quota.",
    "used": "Quota in use.",
    "borrowed": "Use beyond the queue's own quota.",
    "lent": "The queue's idle quota that others use.",
}
# By what is totalled: the metric, its labels, and what it counts.
_COUNTERS = {
    "submitted": ("submitted", ["queue"], "Jobs accepted."),
    "ended": ("ended", ["queue", "outcome"], "Jobs that reached their outcome."),
    "requeued": ("requeues", ["queue"], "Tasks that went back to waiting."),
    "preempted": ("preemptions", ["queue"], "Preemptions, by the victim's queue."),
    "wakes": ("cohort_requeues", ["cohort"], "Times that a cohort's parked jobs were tried again."),
}


class Metrics(Collector):
    def __init__(self, source: Source) -> None:
        self._source = source

    def collect(self) -> Iterator[Metric]:
        if link := self._source.link:  # It doesn't wait for the projector, whose lag it must be able to report.
            yield from _lags(link)
            yield from _of_views(Views(link))
        elif isinstance(export := self._source, ExportSource):
            export.reading.join()
            with export.views(export.latest()) as views:
                yield from list(_of_views(views))


def _lags(link: Link) -> Iterator[Metric]:
    projected, head = Views(link).position(), log_head(link).seq
    gauges = {
        "scheduler_leads": (int(leader_of(link) is not None), "1 while a scheduler leads."),
        "scheduler_lag_messages": (unread_messages(link), "Messages that wait in the inbox."),
        "projector_lag_events": (max(0, head - projected), "Events of the log that the views lack."),
    }
    for name, (value, meaning) in gauges.items():
        yield GaugeMetricFamily(f"cohortq_{name}", meaning, value)
    yield CounterMetricFamily("cohortq_events", "Events logged.", head)
    lag = GaugeMetricFamily("cohortq_consumer_lag_events", "Events that a group has yet to handle.", labels=["group"])
    lost = GaugeMetricFamily("cohortq_consumer_lost_events", "Events that it has lost lately.", labels=["group"])
    for group in consumer_reports(link):
        lag.add_metric([group.name], group.lag_events)
        lost.add_metric([group.name], group.loss.events if group.loss else 0)
    yield from (lag, lost)


def _of_views(views: Views | FoldedViews) -> Iterator[Metric]:
    totals = list(parsed(views.totals()))
    yield from _of_queues(views.queues())
    yield _of_nodes(views.nodes())
    yield _waits(totals)
    for what, (name, labels, meaning) in _COUNTERS.items():
        counter = CounterMetricFamily(f"cohortq_{name}", meaning, labels=labels)
        for total in totals:
            if total.what == what:
                counter.add_metric([total.subject, total.detail][: len(labels)], total.value)
        yield counter


def _of_queues(queues: list[QueueRecord]) -> Iterator[Metric]:
    pending = GaugeMetricFamily("cohortq_pending_jobs", "Jobs that wait.", labels=["queue"])
    running = GaugeMetricFamily("cohortq_running_jobs", "Jobs that run.", labels=["queue"])
    gauges = {
        name: GaugeMetricFamily(f"cohortq_quota_{name}", meaning, labels=["queue", "flavor", "resource"])
        for name, meaning in _QUOTA_GAUGES.items()
    }
    for queue in queues:
        pending.add_metric([queue["name"]], queue["pending"])
        running.add_metric([queue["name"]], queue["running"])
        for use in queue["quotas"]:
            for name, amount in use.items():
                if name in gauges and isinstance(amount, int | float):
                    gauges[name].add_metric([queue["name"], use["flavor"], use["resource"]], amount)
    yield from (pending, running, *gauges.values())


def _of_nodes(nodes: list[NodeRecord]) -> Metric:
    gauge = GaugeMetricFamily("cohortq_nodes", "Nodes.", labels=["state"])
    for state in ("ready", "cordoned", "unreachable", "dead"):
        gauge.add_metric([state], sum(node["state"] == state for node in nodes))
    return gauge


def _waits(totals: list[Total]) -> Metric:
    histogram = HistogramMetricFamily("cohortq_wait_seconds", "From enqueueing to a task's start.", labels=["queue"])
    counts = {(total.subject, int(total.detail)): total.value for total in totals if total.what == "waits"}
    bounds = [*(str(float(bound)) for bound in WAIT_BOUNDS_S), "+Inf"]
    for total in totals:
        if total.what == "waited_ms":
            so_far = accumulate(counts.get((total.subject, bucket), 0) for bucket in range(len(bounds)))
            histogram.add_metric([total.subject], list(zip(bounds, so_far, strict=True)), total.value / 1000)
    return histogram
