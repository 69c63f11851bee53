"""Finds from a Triptych server's metrics how busy each stage was, and what ratio of stages suits the load."""

from collections import defaultdict
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

BusySeconds = dict[tuple[str, str], float]
"""The total of each process, by its stage and its label `process`."""


def read_busy_seconds(exposition: str, model: str) -> BusySeconds:
    """Returns the totals of the gateway and of the model's stages. Another server's metrics give none."""
    try:
        families = list(text_string_to_metric_families(exposition))
    except ValueError:
        return {}
    samples = [
        sample for family in families if family.name == "triptych_busy_seconds" for sample in family.samples
    ]
    names = {sample.labels.get("model_name") for sample in samples} - {None}
    # An alias is not a label, but a server of one model leaves no doubt.
    own_names = {None, *(names if len(names) == 1 else [model])}
    return {
        (sample.labels["stage"], sample.labels.get("process", "")): sample.value
        for sample in samples
        if sample.labels.get("model_name") in own_names
    }


def calculate_stage_metrics(before: BusySeconds, after: BusySeconds, duration: float) -> dict[str, Any]:
    """Returns each stage's mean busy share, and the encoders that keep one decoder as busy as they are."""
    seconds: defaultdict[str, list[float]] = defaultdict(list)
    for stage, process in sorted(before.keys() & after.keys()):
        seconds[stage].append(max(after[stage, process] - before[stage, process], 0))
    shares = {stage: sum(values) / len(values) / duration for stage, values in seconds.items()}
    has_both = "encoder" in shares and shares.get("decoder")
    return {
        "busy_share": shares or None,
        "encoders_per_decoder": sum(seconds["encoder"]) / sum(seconds["decoder"]) if has_both else None,
    }
