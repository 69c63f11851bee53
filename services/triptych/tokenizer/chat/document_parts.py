"""The parts that stand for a document in a conversation: each page's number, its picture and its text."""

from collections.abc import Iterator
from dataclasses import replace

from triptych.core.errors import invalid
from triptych.core.limits import MAX_DOCUMENT_PAGES
from triptych.tokenizer.chat.conversation import MediaPart, Part, join_texts
from triptych.tokenizer.chat.multimodal import MultiModalProcessor, Overrides
from triptych.tokenizer.media.documents.files import DocumentFile
from triptych.tokenizer.media.documents.pages import Page, format_pages
from triptych.tokenizer.media.rasters import Raster
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.content_pb2 import DOCUMENT_CONTENT_IMAGES, DOCUMENT_CONTENT_TEXT, Document


class DocumentParts:
    """One document. It refuses pages of which the model would be given nothing."""

    def __init__(
        self,
        part: MediaPart,
        file: DocumentFile,
        mm_processor: MultiModalProcessor,
        overrides: Overrides,
        vocabulary: Vocabulary,
    ) -> None:
        assert isinstance(part.source, Document)
        self.file = file
        self._part = part
        self._filename = part.source.filename
        self._mm_processor = mm_processor
        self._overrides = overrides
        self._vocabulary = vocabulary
        content = part.source.content
        if content == DOCUMENT_CONTENT_IMAGES and not mm_processor.shows_pages:
            raise invalid(part.param, 'its content cannot be "images", since this model is given no pictures')
        self.has_images = mm_processor.shows_pages and content != DOCUMENT_CONTENT_TEXT
        self.is_low_detail = part.is_low_detail
        if not self.has_images:
            self._refuse_scans(allows_some=content == DOCUMENT_CONTENT_TEXT)

    def min_page_tokens(self) -> Iterator[int]:
        """Yields the least tokens that each page takes."""
        for page, num_tokens in zip(self.file.pages, self.file.text_tokens, strict=True):
            if self.has_images:
                part = self._image_part(page)
                # Some processors make an image smaller if the prompt has many.
                layout = self._mm_processor.layout(part, part.attachment, self._overrides, MAX_DOCUMENT_PAGES)
                num_tokens += sum(item.num_tokens for item in layout.items)
            yield num_tokens

    def parts(self, num_pages: int) -> list[Part]:
        """Returns the parts of the first `num_pages` of the chosen pages, with their texts escaped."""
        pages = self.file.pages[:num_pages]
        self.file.selected = [page.index for page in pages if self.has_images]
        parts: list[Part] = [f"Document: {self._filename}\n" if self._filename else "Document:\n"]
        for page in pages:
            parts.append(f"\nPage {page.index + 1} of {self.file.num_pages}:\n")
            if self.has_images:
                parts += [self._image_part(page), f"\n{page.text}\n" if page.text else "\n"]
            else:
                parts.append(f"{page.text or '(no text)'}\n")
        joined = join_texts([*parts, "\n"])
        return [self._vocabulary.escape(part) if isinstance(part, str) else part for part in joined]

    def _image_part(self, page: Page) -> MediaPart:
        raster = Raster(self.file, page.index, page.size, self._mm_processor.keys["image"])
        return replace(self._part, attachment=raster)

    def _refuse_scans(self, *, allows_some: bool) -> None:
        scans = [page.index for page in self.file.pages if page.is_scan]
        covered = [page.index for page in self.file.pages if page.may_be_stamped_scan]
        # A cover or a title slide looks the same, but is one page among many.
        if len(covered) > len(self.file.pages) // 2:
            scans = sorted({*scans, *covered})
        has_text = any(page.text for page in self.file.pages)
        if has_text and (allows_some or not scans):
            return
        reason = (
            "only text was asked for" if self._mm_processor.shows_pages else "this model is given only text"
        )
        if not has_text:
            raise invalid(self._part.param, f"the document has no text layer, as in a scan, and {reason}")
        raise invalid(
            self._part.param,
            f"pages {format_pages(scans)[:200]} are scans with little or no text layer, and {reason}; "
            'choose other pages, or give the content "text" to go on with what there is',
        )
