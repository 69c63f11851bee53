"""A request once it is ready for the decoder."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triptych.core.prompt import Prompt
from triptych.core.sampling import SamplingParams


@dataclass(frozen=True)
class Media:
    key: str
    preprocess: Callable[[], NDArray[np.float32]]
    """Called, off the event loop, only if the encoder lacks the embeddings."""


@dataclass(frozen=True)
class Job:
    prompt: Prompt
    sampling: SamplingParams
    media: tuple[Media, ...] = ()
    """One for each of the prompt's spans."""
    field_names: Mapping[str, str] = field(default_factory=dict)
    """The request's own names for what the decoder's errors may blame."""


class MediaKeys:
    """Makes keys that cover all that embeddings depend on: weights, dtype, processor settings and bytes."""

    def __init__(self, revision: str, dtype: str, processor_settings: Mapping[str, Any]) -> None:
        circumstances = json.dumps([revision, dtype, processor_settings], sort_keys=True, default=str)
        self._prefix = hashlib.sha256(circumstances.encode()).digest()

    def key(self, content: bytes, options: Mapping[str, Any] | None = None) -> str:
        digest = hashlib.sha256(self._prefix + json.dumps(options, sort_keys=True).encode())
        digest.update(content)
        return digest.hexdigest()
