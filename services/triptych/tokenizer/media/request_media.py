"""The opened attachments of one request."""

from collections.abc import Callable
from dataclasses import dataclass, field

from triptych.core.errors import invalid
from triptych.core.limits import MAX_FILENAME_LENGTH
from triptych.tokenizer.media.audio_files import RequestAudio
from triptych.tokenizer.media.documents.files import DocumentFile
from triptych.tokenizer.media.images import RequestImages
from triptych.tokenizer.media.rasters import RasterCaches, RasterFile
from triptych.tokenizer.media.sources import read_source
from triptych.tokenizer.media.video.files import VideoFile
from triptych.v1.content_pb2 import DOCUMENT_CONTENT_IMAGES, Document, DocumentContent, Video


@dataclass
class RequestMedia:
    """A request's files. `images` or `audio` is None if the model does not take them."""

    caches: RasterCaches
    count_page_tokens: Callable[[str], int]
    context_length: int
    max_image_pixels: int
    images: RequestImages | None = None
    audio: RequestAudio | None = None
    raster_files: dict[str, RasterFile] = field(default_factory=dict)
    """The videos and documents, by path in the request."""
    _are_images_checked: bool = False

    def raster_file(self, source: Video | Document, param: str) -> RasterFile:
        """Returns the file of a video or a document, which may not be open yet."""
        if param not in self.raster_files:
            if isinstance(source, Video):
                self.raster_files[param] = VideoFile(read_source(source, param), param, self.caches)
            else:
                self.raster_files[param] = self._document_file(source, param)
        return self.raster_files[param]

    async def check(self) -> bool:
        """Reads all that the prompt uses, in the media pool. Returns whether a size or key changed."""
        has_changed = False
        if self.images and not self._are_images_checked:
            has_changed = await self.images.check()
        self._are_images_checked = True
        for file in self.raster_files.values():
            has_changed |= await file.check()
        return has_changed

    def check_blocking(self) -> bool:
        """Does what `check` does, on the current thread."""
        images = self.images.open({}).values() if self.images and not self._are_images_checked else ()
        self._are_images_checked = True
        changes = [image.check() for image in images]
        changes += [file.hash_selected() for file in self.raster_files.values()]
        return any(changes)

    def _document_file(self, source: Document, param: str) -> DocumentFile:
        if source.content not in DocumentContent.values():
            raise invalid(param, f"the content {source.content} is unknown")
        if len(source.filename) > MAX_FILENAME_LENGTH:
            raise invalid(param, f"its filename is longer than {MAX_FILENAME_LENGTH} characters")
        return DocumentFile(
            read_source(source, param),
            param,
            self.caches,
            choice=source.pages,
            with_text=source.content != DOCUMENT_CONTENT_IMAGES,
            count_tokens=self.count_page_tokens,
            max_tokens=self.context_length,
            max_pixels=self.max_image_pixels,
        )
