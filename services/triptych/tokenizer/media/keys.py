"""Names a picture or a recording for the caches."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any


class MediaKeys:
    """Makes keys that cover all that embeddings depend on: weights, dtype, processor settings and bytes."""

    def __init__(self, revision: str, dtype: str, processor_settings: Mapping[str, Any]) -> None:
        circumstances = json.dumps([revision, dtype, processor_settings], sort_keys=True, default=str)
        self._prefix = hashlib.sha256(circumstances.encode()).digest()

    def key(self, content: bytes, options: Mapping[str, Any] | None = None) -> str:
        digest = hashlib.sha256(self._prefix + json.dumps(options, sort_keys=True).encode())
        digest.update(content)
        return digest.hexdigest()
