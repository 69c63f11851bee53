"""Builds a model from its checkpoint's headers alone, to find what is missing, spare or misshapen."""

import logging
from dataclasses import dataclass

from triptych.checkpoints.hub import fetch_weights
from triptych.checkpoints.weights import DryRunReader
from triptych.core.errors import StartupError
from triptych.core.settings import Settings
from triptych.kernels.reference import ReferenceKernels
from triptych.models.family import Family
from triptych.models.planning.placement import place
from triptych.models.registry import blaming_config, open_family

logger = logging.getLogger(__name__)

_ALWAYS_UNUSED = r"\.(inv_freq|position_ids|input_scale|activation_scale|[kv]_scale)$"
_MOST_TOLD = 12


@dataclass(frozen=True)
class Findings:
    problems: list[str]
    unexpected: list[str]
    shapes: dict[str, tuple[int, ...]]
    """Of the tensors that the model reads."""

    def require_none(self, family: Family) -> None:
        if self.problems:
            more = [f"and {len(self.problems) - _MOST_TOLD} more"] if len(self.problems) > _MOST_TOLD else []
            lines = [
                f"{family.checkpoint.folder} does not fit its config:",
                *self.problems[:_MOST_TOLD],
                *more,
            ]
            raise StartupError("\n  ".join(lines))


def inspect(family: Family) -> Findings:
    inspector, kernels = DryRunReader(family.checkpoint), ReferenceKernels()
    with blaming_config(family.checkpoint):
        family.load_language_model(kernels, 1, reader=inspector)
        if family.stream_values:
            family.load_stream_tower(kernels, 1, 1, inspector)
        elif family.media:
            family.load_tower(kernels, 1, inspector)
    return Findings(
        *inspector.findings("|".join(filter(None, (_ALWAYS_UNUSED, family.unused)))), inspector.asked
    )


def open_and_check(settings: Settings, stage: str) -> tuple[Family, Settings]:
    """A stage's first step. Weights are downloaded only once they are known to fit."""
    family = open_family(settings, weights=False)
    findings = inspect(family)
    findings.require_none(family)
    for line in findings.unexpected[:_MOST_TOLD]:
        logger.warning("%s", line)
    [placed] = place([(family, settings)], stage)
    fetch_weights(family.checkpoint)
    return family, placed[stage]
