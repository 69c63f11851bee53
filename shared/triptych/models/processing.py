"""The contract between the tokenizer service and a family's media processors.

A model has one `MediaProcessor` for each modality that it takes. The processor turns an attachment (one
image, video or audio file of a request) into a `MediaLayout`: the text that stands for it in the prompt, and
one or more `MediaItem`s. A layout is made from sizes alone, so an item that the encoder has cached is never
preprocessed.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from triptych.core.prompt import MediaSpan, Modality, SpanUse

MediaInputs = dict[str, NDArray[np.float32]]
"""A tower's input tensors for one item, by name, such as `{"pixel_values": ...}`."""
ProcessorOptions = Mapping[str, Any]
"""Processor settings that a request can choose, as JSON values by name."""


def float32_bytes(*shape: int) -> int:
    """Returns the size of a float32 tensor of this shape."""
    return 4 * math.prod(shape)


@dataclass(frozen=True)
class MediaItem:
    """The unit that a tower encodes and the encoder caches, such as an image or a window of audio."""

    modality: Modality
    key: str
    """The cache key. Items with equal keys have equal embeddings."""
    num_tokens: int
    """The number of embeddings that the tower returns for the item."""
    num_input_bytes: int
    """The size of what `preprocess` returns. The encoder reserves memory by it, and takes it as the cost."""
    preprocess: Callable[[], MediaInputs]
    """Makes the tower's inputs. It is called on a worker thread, and only on an encoder cache miss."""
    use: SpanUse = SpanUse.REPLACE
    grid_width: int = 0
    """For M-RoPE, the width of the 2-D grid that the item's tokens form. 0 means no grid."""
    is_bidirectional: bool = False
    """Whether the item's tokens attend to each other in both directions."""
    grid_time: int | None = None
    """As in `MediaSpan`."""
    preprocess_seconds: float = 0
    """An estimate of the CPU time of `preprocess`. The tokenizer service fills it in, not the processor."""
    preprocess_bytes: int = 0
    """An estimate of the peak memory of `preprocess`, which the tokenizer service also fills in."""

    def to_span(self, start: int = 0, is_embed: bytes = b"") -> MediaSpan:
        """Returns the span that places the item at position `start`. `is_embed` is as in `MediaSpan`."""
        return MediaSpan(
            key=self.key,
            start=start,
            length=len(is_embed) or self.num_tokens,
            use=self.use,
            is_embed=is_embed,
            grid_width=self.grid_width,
            is_bidirectional=self.is_bidirectional,
            grid_time=self.grid_time,
        )


@dataclass(frozen=True)
class MediaLayout:
    """The prompt text and the items of one attachment."""

    text: str
    """Replaces the template's placeholder token, and is not expanded again, so it may contain that token."""
    items: tuple[MediaItem, ...]
    """In order, each item takes the next `num_tokens` occurrences of the embed token in `text`."""


class Attachment(Protocol):
    """One media file of a request, as a processor sees it."""

    def cache_key(self, options: ProcessorOptions) -> str:
        """Hashes the file with `options`, the processor's settings and the model's weights and dtype.

        A processor that makes several items of one attachment appends each item's index to this key.
        """


class ImageAttachment(Attachment, Protocol):
    """An image file. `width` and `height` are those of the decoded pixels."""

    width: int
    height: int

    def decode(self) -> Image:
        """Decodes the file to RGB. Call it only from `MediaItem.preprocess`, so no pixels wait in a queue."""


class AudioAttachment(Attachment, Protocol):
    """An audio file in a chat prompt. Both methods raise InvalidRequest if the file cannot be read."""

    def count_samples(self, sample_rate: int) -> int:
        """Returns the length that `decode` would give, without keeping the samples."""

    def decode(self, sample_rate: int) -> NDArray[np.float32]:
        """Decodes the file to mono samples at `sample_rate` Hz, of shape [num_samples]."""


AttachmentT = TypeVar("AttachmentT", contravariant=True)


class MediaProcessor(Protocol[AttachmentT]):
    """Turns the attachments of one modality into prompt text and items. It is called from several threads."""

    placeholder_token: str
    """The special token, or run of them, that the chat template writes once for each attachment."""
    embed_token: str
    """The special token whose positions take the tower's embeddings. It is often the placeholder token."""
    settings: Mapping[str, Any]
    """Everything besides an attachment's options that decides its tensors. Cache keys include it."""
    override_names: Collection[str]
    """The `mm_processor_kwargs` that this processor reads. Other modalities' processors do not get them."""

    def resolve_options(
        self, overrides: ProcessorOptions, *, low_detail: bool, num_attachments: int
    ) -> ProcessorOptions:
        """Returns the options for one of a prompt's `num_attachments` attachments of this modality.

        `overrides` are the server's and the request's `mm_processor_kwargs`. Raises ValueError for any that
        is not known to be safe.
        """

    def layout(self, attachment: AttachmentT, options: ProcessorOptions, /) -> MediaLayout:
        """Returns the attachment's prompt text and items, without preprocessing it."""


class AudioProcessor(MediaProcessor[AudioAttachment], Protocol):
    """The processor of audio in a prompt. A file may be as short as one sample, or silent."""

    sample_rate: int
    """The rate in Hz at which the processor asks for an attachment's samples."""
    max_seconds: float
    """The longest attachment that the model takes. A longer one is refused before `layout` is called."""
