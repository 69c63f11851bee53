"""Fixed limits on what a request may carry. The limits that flags can change are in `settings`."""

from triptych.core.sizes import MIB

MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 256
"""Maximum number of characters in one stop string."""
MAX_CHOICES = 128
"""Maximum number of completions for one prompt (OpenAI's `n`)."""
MAX_LOGPROBS = 20
"""Maximum number of top log-probabilities for each token."""
MAX_TOOLS = 128
MAX_JSON_VALUES = 500_000
"""Maximum number of values in a JSON text. A parsed value takes about fifty times the bytes of its text."""
MAX_JSON_FIELD_LENGTH = 1 * MIB
"""Maximum number of characters in a schema, a tool call's arguments or a grammar."""
MAX_TOKENIZE_LENGTH = 1 * MIB
"""Maximum number of characters to tokenize, or of tokens to detokenize."""
MAX_TOWER_INPUT_BYTES = 256 * MIB
"""Maximum size of one image or audio item after preprocessing."""
ENCODER_INPUT_BUDGET_BYTES = 256 * MIB
"""Maximum size of the preprocessed items that an encoder holds, besides one item of any size."""
MEDIA_POOL_BUDGET_BYTES = 1024 * MIB
"""Maximum memory of the images that a tokenizer is decoding and preprocessing, besides one of any size."""
MAX_IMAGE_SIDE = 1_000_000
"""Maximum width or height of an image. Resizing takes about 50 bytes for each row and each column."""
MAX_JPEG_SCANS = 500
"""Maximum number of scans in a JPEG file. Each is a pass over the image, and encoders write about ten."""


def max_bytes_per_image(max_image_pixels: int) -> int:
    """Returns the most memory that decoding or preprocessing one image may take."""
    # WebP's decoder holds four copies of 4 bytes a pixel. The minimum leaves room for the largest tensors.
    return 16 * max(max_image_pixels, 64_000_000) + 256 * MIB
