"""Exports this process's Prometheus metrics, each with the labels `stage` and `model_name`.

A metric is either declared with prometheus_client, or registered here as a function that is called at each
scrape. The gateway serves several models, so its metrics have no `model_name`.
"""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import prometheus_client
from prometheus_client import REGISTRY, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from triptych.core.admission import Admission
from triptych.core.errors import StartupError

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
"""The media type of Prometheus's text format."""
LATENCY_BUCKETS = tuple(0.005 * 2**power for power in range(17))
"""The buckets of a latency histogram, in seconds. They double from 5 ms to about five minutes."""

RUNNING_HELP = "Requests that a stage is computing. A tokenizer counts those that are in no decoder."
WAITING_HELP = "Requests that are not running. A tokenizer counts those that are in no decoder's queue."

_process_labels: dict[str, str] = {}
"""The labels that are added to every metric of this process."""
_callbacks: list[Callable[[], Metric]] = []
"""One function for each metric registered with `gauge` or `counter`, which returns its current sample."""


class _Collector:
    """Adapts a function to prometheus_client's collector interface."""

    def __init__(self, collect: Callable[[], Iterable[Metric]]) -> None:
        self.collect = collect


def start_metrics(stage: str, model_name: str) -> None:
    """Sets this process's labels, and turns off prometheus_client's GC, platform and `_created` metrics."""
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    REGISTRY.unregister(prometheus_client.GC_COLLECTOR)
    REGISTRY.unregister(prometheus_client.PLATFORM_COLLECTOR)
    _process_labels["stage"] = stage
    if model_name:
        _process_labels["model_name"] = model_name


def gauge(name: str, help: str, read: Callable[[], float], **labels: str) -> None:
    """Registers a gauge for a value that the service already tracks. `read` is called at each scrape."""
    _callbacks.append(lambda: _add_labels(GaugeMetricFamily(name, help, read()), labels))


def counter(name: str, help: str, read: Callable[[], float], **labels: str) -> None:
    """Registers a counter for a total that the service already tracks. `read` is called at each scrape."""
    _callbacks.append(lambda: _add_labels(CounterMetricFamily(name, help, read()), labels))


def publish_requests(admission: Admission) -> None:
    """Registers the gauge of the requests that `admission` currently holds."""
    gauge("triptych_requests_in_flight", "Requests that the process holds.", lambda: admission.num_requests)


def publish_busy_seconds(read: Callable[[], float] = time.process_time) -> None:
    """Registers the counter of the time in which this process has worked, by default on any processor."""
    counter("triptych_busy_seconds", "Time in towers or steps, or else of the processor.", read)


def exposition(other_expositions: Sequence[str] = ()) -> bytes:
    """Returns this process's metrics in Prometheus's text format, merged with those of other processes.

    The samples of each of `other_expositions` get its index as the label `process`.
    """
    families = _collect_own()
    for index, text in enumerate(other_expositions):
        for family in text_string_to_metric_families(text):
            families.append(_add_labels(family, {"process": str(index)}))
    collector: Any = _Collector(lambda: _merge_by_name(families))
    return prometheus_client.generate_latest(collector)


def serve_metrics(host: str, port: int) -> None:
    """Serves this process's metrics over HTTP from a background thread, or raises `StartupError`."""
    registry = prometheus_client.CollectorRegistry()
    collector: Any = _Collector(lambda: _merge_by_name(_collect_own()))
    registry.register(collector)
    try:
        prometheus_client.start_http_server(port, addr=host, registry=registry)
    except OSError as error:
        raise StartupError(f"--metrics-port: cannot listen on {port}: {error.strerror}") from None


def _collect_own() -> list[Metric]:
    """Reads every metric of this process."""
    families = list(REGISTRY.collect())
    families += [callback() for callback in _callbacks]
    return [_add_labels(family, _process_labels) for family in families]


def _add_labels(family: Metric, labels: Mapping[str, str]) -> Metric:
    """Adds labels to every sample of `family` in place, and returns it. A sample's own labels win."""
    family.samples = [sample._replace(labels={**labels, **sample.labels}) for sample in family.samples]
    return family


def _merge_by_name(families: Iterable[Metric]) -> Iterable[Metric]:
    """Joins the families that have the same name, since the text format allows each name only once."""
    merged: dict[str, Metric] = {}
    for family in families:
        if family.name in merged:
            merged[family.name].samples += family.samples
        else:
            merged[family.name] = family
    return merged.values()
