"""Fixed limits on what a request may carry. The limits that flags can change are in `settings`."""

from triptych.core.sizes import MIB

MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 256
"""Maximum number of characters in one stop string."""
MAX_BAD_WORDS = 4096
MAX_BAD_WORD_LENGTH = 256
"""Maximum number of characters in one of `bad_words`."""
MAX_PATTERN_SIZE = 4096
"""Maximum number of tokens in a pattern that `repetition_detection` looks for."""
MAX_CHOICES = 128
"""Maximum number of completions for one prompt (OpenAI's `n`)."""
MAX_LOGPROBS = 20
"""Maximum number of top log-probabilities for each token."""
MAX_POOLING_INPUTS = 16_384
"""Maximum number of inputs to embed, or of documents to score, in one request."""
MAX_POOLING_TOKENS = 4 * MIB
"""Maximum number of tokens in all of them, with a query counted for each of its documents."""
MAX_POOLING_ATTACHMENTS = 1024
"""Maximum number of attachments in all of them."""
MAX_TOOLS = 128
MAX_MESSAGES = 16_384
MAX_MESSAGE_PARTS = 32_768
"""Maximum number of content parts and tool calls in all of a conversation's messages."""
MAX_TEXT_BYTES = 32 * MIB
"""Maximum size in UTF-8 of all the text in a request, or of a detokenized text. Media is not text."""
MAX_SAMPLING_ENTRIES = 1 << 20
"""Maximum number of entries in `logit_bias`, `stop_token_ids` and `bad_words`, over all choices' copies."""
MAX_OBJECT_FIELDS = 256
"""Maximum number of fields, known or not, in one object of a request, such as a message."""
MAX_FORM_FIELDS = 64
"""Maximum number of text fields in a form, and of files. Up to 1 MiB of each is held in memory."""
MAX_RESPONSE_BYTES = 256 * MIB
"""Maximum size, as protobuf, of an answer that the gateway holds because it is not streamed."""
MAX_WEBSOCKET_MESSAGE_BYTES = 16 * MIB
LARGE_REQUEST_BYTES = 8 * MIB
"""Requests over this size are parsed and sent one at a time, since each copy of one holds the GIL."""
MAX_JSON_VALUES = 500_000
"""Maximum number of values in a JSON text, or of fields in a gRPC message."""
PARSED_VALUE_BYTES = 100
"""About the memory that one such value takes once it is parsed, however short its text is."""
MAX_JSON_DIGITS = 16 * MAX_JSON_VALUES
"""Maximum number of digits in all of a JSON text's numbers. Parsing one takes the square of its length."""
MAX_JSON_FIELD_LENGTH = 1 * MIB
"""Maximum number of characters in a schema, a tool call's arguments or a grammar."""
MAX_TOKENIZE_LENGTH = 1 * MIB
"""Maximum number of characters in a raw prompt to tokenize, and of tokens to return or to detokenize."""
MIN_PROMPT_TOKEN_LIMIT = 1 << 18
"""A prompt's texts are tokenized only if they have at most this many tokens, or twice the context."""
MAX_TOWER_INPUT_BYTES = 256 * MIB
"""Maximum size of one image or audio item after preprocessing."""
ENCODER_INPUT_BUDGET_BYTES = 256 * MIB
"""Maximum size of the preprocessed items that an encoder holds, besides one item of any size."""
MEDIA_POOL_BUDGET_BYTES = 1024 * MIB
"""Maximum memory of the media that a tokenizer is decoding and preprocessing, besides one of any size."""
MAX_PROMPT_AUDIO_SAMPLES = 20 * 60 * 16_000
"""Maximum length of an audio file in a prompt, which is preprocessed whole: 20 minutes at 16 kHz."""
MAX_IMAGE_SIDE = 1_000_000
"""Maximum width or height of an image. Resizing takes about 50 bytes for each row and each column."""
MAX_JPEG_SCANS = 500
"""Maximum number of scans in a JPEG file. Each is a pass over the image, and encoders write about ten."""
MAX_VIDEO_SECONDS = 12 * 3600
MAX_VIDEO_FRAMES = 2_000_000
MAX_VIDEO_PIXELS = 36_000_000
"""Maximum size of a video's frame as it is stored, which is enough for 8K."""
MAX_FRAME_PIXELS = 1920 * 1080
"""A larger frame is scaled down to this size before a processor sees it."""
MAX_SAMPLED_FRAMES = 768
"""Maximum number of one video's frames in a prompt, as in Qwen's processors."""
MAX_DOCUMENT_PAGES = 20_000
MAX_PAGE_PIXELS = 4_200_000
"""A page's picture is scaled down to this size, which is that of A3 at 144 dpi."""
MAX_FILENAME_LENGTH = 1024
RASTER_CACHE_BYTES = 256 * MIB
"""The size of a tokenizer's cache of the pixels of frames and pages."""
PARSED_MEDIA_CACHE_BYTES = 64 * MIB
"""The size of its cache of videos' lists of frames, documents' texts, and the hashes of those pixels."""


def max_bytes_per_image(max_image_pixels: int) -> int:
    """Returns the most memory that decoding or preprocessing one image may take."""
    # WebP's decoder holds four copies of 4 bytes a pixel. The minimum leaves room for the largest tensors.
    return 16 * max(max_image_pixels, 64_000_000) + 256 * MIB


def audio_preprocess_bytes(num_samples: int) -> int:
    """Returns the most memory that decoding and preprocessing a prompt's audio file may take."""
    # A decoder's blocks, and then the copies of the samples and of their complex spectrogram.
    return 64 * MIB + 48 * num_samples


MAX_INT32 = 2**31 - 1
"""The largest value of a gRPC option, and of most counts in the protos."""
