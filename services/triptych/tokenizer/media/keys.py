"""Cache keys for media items. The disk cache outlives a release, so the hashing must never change."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any


class MediaKeys:
    """Makes keys that cover all that embeddings depend on: weights, dtype, processor settings and bytes."""

    def __init__(self, revision: str, dtype: str, processor_settings: Mapping[str, Any]) -> None:
        model_identity = json.dumps([revision, dtype, processor_settings], sort_keys=True, default=str)
        self._model_hash = hashlib.sha256(model_identity.encode()).digest()

    def key(self, content: bytes, options: Mapping[str, Any] | None = None) -> str:
        """Returns the key, in hex, of a file or of raw samples that are processed with `options`."""
        digest = hashlib.sha256(self._model_hash)
        digest.update(json.dumps(options, sort_keys=True).encode())
        digest.update(content)
        return digest.hexdigest()
