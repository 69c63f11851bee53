"""Fixed bounds on what a request may carry. The adjustable ones are in `settings`."""

from triptych.core.sizes import MIB

MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 256
MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_TOOLS = 128
MAX_JSON_VALUES = 500_000
"""Parsed, a value takes some fifty times the bytes that it took as text."""
MAX_JSON_FIELD_LENGTH = 1 * MIB
"""Characters in a schema, in a call's arguments or in a grammar."""
MAX_TOKENIZE_LENGTH = 1 * MIB
"""Characters to tokenize, or tokens to detokenize."""
MAX_TOWER_INPUT_BYTES = 256 * MIB
"""One picture or recording, preprocessed."""
