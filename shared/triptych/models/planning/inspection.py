"""Checks a checkpoint by loading it from its headers alone, to find missing, extra and misshapen tensors."""

import logging
from dataclasses import dataclass

from triptych.checkpoints.dry_run import DryRunReader
from triptych.checkpoints.hub import fetch_weights
from triptych.core.errors import StartupError
from triptych.core.settings import DECODER, ENCODER, Settings
from triptych.kernels.reference import ReferenceKernels
from triptych.models.family import Family, StreamingTowerSpec
from triptych.models.planning.placement import place
from triptych.models.registry import (
    open_family,
    reporting_config_errors,
    select_stage_weights,
    stage_weights_pattern,
)

logger = logging.getLogger(__name__)

_ALWAYS_IGNORED_WEIGHTS = (
    r"\.(inv_freq|position_ids|weight_shape|activation_scale|(input|output|[qkv])_(scale|zero_point))$"
)
_MAX_REPORTED_LINES = 12


@dataclass(frozen=True)
class Findings:
    """The result of comparing a checkpoint's tensors with those that its config implies."""

    problems: list[str]
    """A line for each kind of tensor that is missing or has the wrong shape or type."""
    unexpected: list[str]
    """A line for each kind of tensor that the model does not read."""
    shapes: dict[str, tuple[int, ...]]
    """The shapes of the tensors that the model reads, by name."""

    def require_none(self, family: Family) -> None:
        """Raises a StartupError that lists the problems, if there are any."""
        if not self.problems:
            return
        lines = [f"{family.checkpoint.name} does not fit its config:", *self.problems[:_MAX_REPORTED_LINES]]
        if len(self.problems) > _MAX_REPORTED_LINES:
            lines.append(f"and {len(self.problems) - _MAX_REPORTED_LINES} more")
        raise StartupError("\n  ".join(lines))


def inspect(family: Family, stage: str | None = None) -> Findings:
    """Builds the language model and every tower without reading a weight, and reports what did not match.

    With `stage`, only that stage's part is built and reported on.
    """
    reader = DryRunReader(family.checkpoint)
    kernels = ReferenceKernels()
    with reporting_config_errors(family.checkpoint):
        if stage != ENCODER and family.has_decoder:
            family.load_language_model(kernels, max_tokens=1, reader=reader)
        for tower in family.towers if stage != DECODER else ():
            if isinstance(tower, StreamingTowerSpec):
                family.load_streaming_tower(tower, kernels, max_tokens=1, max_streams=1, reader=reader)
            else:
                family.load_tower(tower, kernels, max_tokens=1, reader=reader)
    other_stage = f"^(?!{stage_weights_pattern(family, stage)})" if stage else ""
    ignored_weights = "|".join(filter(None, (_ALWAYS_IGNORED_WEIGHTS, family.ignored_weights, other_stage)))
    problems, unexpected = reader.findings(ignored_weights)
    return Findings(problems, unexpected, reader.expected_shapes)


def open_and_check(settings: Settings, stage: str) -> tuple[Family, Settings]:
    """Opens a stage's checkpoint, checks its tensors and memory, and only then downloads the weights.

    Returns the family, and the settings with the stage's device and GPU share decided.
    """
    family = open_family(settings, weights=False)
    if stage == DECODER and not family.has_decoder:
        raise StartupError(
            f"{family.checkpoint.name} has no decoder, only an encoder (in the chart: encoderOnly)"
        )
    is_partial = select_stage_weights(family, stage)
    findings = inspect(family, stage if is_partial else None)
    findings.require_none(family)
    for line in findings.unexpected[:_MAX_REPORTED_LINES]:
        logger.warning("%s", line)
    [settings_by_stage] = place([(family, settings)], stage)
    fetch_weights(family.checkpoint)
    return family, settings_by_stage[stage]
