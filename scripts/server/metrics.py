"""What /metrics reports. Every label comes from the routes, the served folders' names or their saved tasks."""

from collections.abc import Collection, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from triptych.server.served import Served
from triptych.server.work import Deciding


class Metrics(Collector):
    """Counts requests as they end, and reads all else from the served folders when it is asked."""

    def __init__(self, served: Sequence[Served]) -> None:
        self.served, self.registry = served, CollectorRegistry()
        self.routes: Collection[str] = ()
        self._requests = Counter("triptych_requests", "Requests.", ["route", "status"], registry=self.registry)
        self._seconds = Histogram("triptych_request_seconds", "Time to answer.", ["route"], registry=self.registry)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        labels = ["model"]
        rows = CounterMetricFamily("triptych_rows", "Rows that a model has worked on.", labels=labels)
        batches = CounterMetricFamily("triptych_batches", "The batches that they came in.", labels=labels)
        waiting = GaugeMetricFamily("triptych_waiting_rows", "Rows in the queue.", labels=labels)
        loaded = GaugeMetricFamily("triptych_loaded_timestamp_seconds", "When it was last loaded.", labels=labels)
        stale = GaugeMetricFamily("triptych_stale", "1 if its folder has changed, and does not load.", labels=labels)
        families: list[CounterMetricFamily | GaugeMetricFamily] = [rows, batches, waiting, loaded, stale]
        for item in self.served:
            values = (item.batcher.rows, item.batcher.batches, item.batcher.waiting(), item.loaded_at, item.is_stale)
            for family, value in zip(families, values):
                family.add_metric([item.name], value)
        yield from (*families, *self._of_tasks())

    def _of_tasks(self) -> Iterator[Metric]:
        labels, of_share = ["model", "task"], ["model", "task", "outcome", "answer"]
        rows = GaugeMetricFamily("triptych_task_recent_rows", "How many rows the shares are of.", labels=labels)
        now = GaugeMetricFamily("triptych_task_share", "An outcome's share of the recent rows.", labels=of_share)
        usual = GaugeMetricFamily("triptych_task_calibration_share", "Its share at calibration.", labels=of_share)
        drifting = GaugeMetricFamily("triptych_task_drifting", "1 if they differ by more than chance.", labels=labels)
        for item in self.served:
            for task, drift in item.loaded.decider.drift.items() if isinstance(item.loaded, Deciding) else ():
                shares = drift.shares()
                rows.add_metric([item.name, task], drift.rows)
                drifting.add_metric([item.name, task], any(share.differs for share in shares))
                for share in shares:
                    now.add_metric([item.name, task, share.kind, share.answer], share.now)
                    if share.usual is not None:
                        usual.add_metric([item.name, task, share.kind, share.answer], share.usual)
        yield from (rows, now, usual, drifting)

    def record(self, path: str, status: int, seconds: float) -> None:
        route = path if path in self.routes else "other"
        self._requests.labels(route, status).inc()
        if status == 200:  # refusals are quick, and would make an overloaded server look fast
            self._seconds.labels(route).observe(seconds)
