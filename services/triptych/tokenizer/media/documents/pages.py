"""A document's pages, and the notation in which a request chooses some."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from triptych.core.limits import MAX_DOCUMENT_PAGES
from triptych.tokenizer.media.workers import MediaError

_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:([-\u2013])\s*([0-9]{1,9})?\s*)?")
_MAX_CHOICE_LENGTH = 4096


@dataclass(frozen=True)
class Page:
    """What a prompt's layout needs of a page."""

    index: int
    size: tuple[int, int]
    """The (width, height) of its picture."""
    text: str = ""
    is_scan: bool = True
    """Whether it shows something substantial, and has no text."""
    may_be_stamped_scan: bool = False
    """Whether a picture covers it, and its text is no more than a line such as a scanner's name."""
    num_bytes: int = 0
    """The memory that decoding it takes, where the file says."""


def check_num_pages(num_pages: int) -> None:
    if num_pages > MAX_DOCUMENT_PAGES:
        raise MediaError(f"the document has more than the limit of {MAX_DOCUMENT_PAGES:,} pages")
    if not num_pages:
        raise MediaError("the document has no pages")


def choose_pages(choice: str, num_pages: int) -> list[int]:
    """Returns the rising indices of the pages in a choice such as "1-3,7,10-". An empty one means all."""
    if not choice.strip():
        return list(range(num_pages))
    if len(choice) > _MAX_CHOICE_LENGTH:
        raise MediaError(f"pages is longer than {_MAX_CHOICE_LENGTH} characters")
    indices: set[int] = set()
    for part in choice.split(","):
        match = _RANGE.fullmatch(part)
        if not match:
            raise MediaError(f'pages must be numbers and ranges, as in "1-3,7,10-", not {part[:40]!r}')
        first = int(match[1])
        last = int(match[3] or num_pages) if match[2] else first
        if match[3] and first > last:
            raise MediaError(f"pages has {part.strip()}, which runs backwards")
        if not 1 <= first <= last <= num_pages:
            raise MediaError(f"pages has {part.strip()}, but the document's are 1 to {num_pages}")
        indices.update(range(first - 1, last))
    return sorted(indices)


def format_pages(indices: Sequence[int]) -> str:
    """Returns the choice that gives these rising indices."""
    ranges = []
    for _, run in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
        numbers = [index + 1 for _, index in run]
        ranges.append(f"{numbers[0]}-{numbers[-1]}" if len(numbers) > 1 else str(numbers[0]))
    return ",".join(ranges)
