"""This process's Prometheus metrics. Each gets the labels `stage` and, but in a gateway, `model_name`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import prometheus_client
from prometheus_client import REGISTRY, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from triptych.core.admission import Admission
from triptych.core.errors import StartupError

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
SECONDS = tuple(0.005 * 2**power for power in range(17))
"""Histogram buckets, from 5 ms to five minutes."""

_labels: dict[str, str] = {}
_readings: list[Callable[[], Metric]] = []


class _Collector:
    def __init__(self, collect: Callable[[], Iterable[Metric]]) -> None:
        self.collect = collect


def start_metrics(stage: str, model_name: str) -> None:
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    for unwanted in (prometheus_client.GC_COLLECTOR, prometheus_client.PLATFORM_COLLECTOR):
        REGISTRY.unregister(unwanted)
    _labels.update({"stage": stage} | ({"model_name": model_name} if model_name else {}))


def gauge(name: str, help: str, read: Callable[[], float], **labels: str) -> None:
    """For a level that the service keeps anyway. It is read at each scrape."""
    _readings.append(lambda: _labelled(GaugeMetricFamily(name, help, read()), labels))


def counter(name: str, help: str, read: Callable[[], float], **labels: str) -> None:
    _readings.append(lambda: _labelled(CounterMetricFamily(name, help, read()), labels))


def publish_requests(admission: Admission) -> None:
    gauge("triptych_requests_in_flight", "Requests that the process holds.", lambda: admission.requests)


def exposition(others: Sequence[str] = ()) -> bytes:
    """`others` are the expositions of further processes, which are told apart by the label `process`."""
    theirs = [
        _labelled(family, {"process": str(index)})
        for index, text in enumerate(others)
        for family in text_string_to_metric_families(text)
    ]
    collector: Any = _Collector(lambda: _merged([*_own(), *theirs]))
    return prometheus_client.generate_latest(collector)


def serve_metrics(host: str, port: int) -> None:
    registry = prometheus_client.CollectorRegistry()
    collector: Any = _Collector(lambda: _merged(_own()))
    registry.register(collector)
    try:
        prometheus_client.start_http_server(port, host, registry)
    except OSError as error:
        raise StartupError(f"--metrics-port: cannot listen on {port}: {error.strerror}") from None


def _own() -> list[Metric]:
    return [_labelled(family, _labels) for family in (*REGISTRY.collect(), *(read() for read in _readings))]


def _labelled(family: Metric, labels: Mapping[str, str]) -> Metric:
    family.samples = [sample._replace(labels={**labels, **sample.labels}) for sample in family.samples]
    return family


def _merged(families: Iterable[Metric]) -> Iterable[Metric]:
    merged: dict[str, Metric] = {}
    for family in families:
        if merged.setdefault(family.name, family) is not family:
            merged[family.name].samples += family.samples
    return merged.values()
