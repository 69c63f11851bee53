"""Fixed bounds on what a request may carry. The adjustable ones are in `settings`."""

from triptych.core.sizes import MIB

MAX_REQUEST_BYTES = 128 * MIB
"""An HTTP body, a gRPC message, or a recording sent in pieces."""
MAX_IMAGE_PIXELS = 128_000_000
MAX_IMAGES = 32
MAX_AUDIO_SECONDS = 600
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 256
MAX_TOWER_INPUT_BYTES = 256 * MIB
"""One picture or recording, preprocessed."""
