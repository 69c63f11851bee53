"""The jobs that parse a PDF with PDFium, in a subprocess. That build runs no scripts and follows no links."""

import ctypes
import functools
import math
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pypdfium2
from pypdfium2 import raw

from triptych.core.limits import MAX_PAGE_PIXELS, MAX_TEXT_BYTES
from triptych.tokenizer.media.documents.pages import Page, check_num_pages, choose_pages
from triptych.tokenizer.media.workers import MediaError

_PIXELS_PER_POINT = 2
_MIN_LONGER_SIDE = 1024
_MAX_SIDE = 16_384
_MIN_SCAN_COVERAGE = 0.25
_MIN_STAMPED_SCAN_COVERAGE = 0.6
_MAX_STAMP_LENGTH = 100
_MIN_OUTLINED_TEXT_PATHS = 50
_OBJECT_START = re.compile(rb"\d \d+ obj\b")
_FLATE_STREAM = re.compile(rb"/Filter[\s\[]{0,9}/FlateDecode[^<>]{0,200}>>\s{0,9}stream(?:\r\n|\r|\n)")
_ZEROED_STREAM = re.compile(rb"/Filter[^<>]{0,200}>>\s{0,9}stream\s{1,2}\x00{32}")
_STREAM_START_BYTES = 1024
_TEXT_REPLACEMENTS = str.maketrans({"\r": None, "\0": None, "\x02": "-\n", "\ufffe": "-\n"})
"""PDFium joins the halves of a hyphenated word with one of two marks."""
_INVISIBLE_FLAGS = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_CHECKED_FIELDS = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)


def read(data: bytes, choice: str) -> Iterator[int | Page]:
    """Yields the number of pages, and then each chosen one."""
    document = _open(data)
    yield len(document)
    is_damaged = functools.cache(lambda: _has_unreadable_stream(document, data))
    for index in choose_pages(choice, len(document)):
        page = _load_page(document, index)
        if not raw.FPDFPage_CountObjects(page) and is_damaged():
            raise MediaError(f"the document is damaged: page {index + 1} cannot be read")
        text = "\n".join(filter(None, [_read_text(page), *_read_annotations(document, page)]))
        scale = _scale(page)
        size = (math.ceil(page.get_width() * scale), math.ceil(page.get_height() * scale))
        coverage, num_paths = _measure_drawings(page) if len(text) <= _MAX_STAMP_LENGTH else (0, 0)
        shows_much = coverage >= _MIN_SCAN_COVERAGE or num_paths >= _MIN_OUTLINED_TEXT_PATHS
        is_covered = coverage >= _MIN_STAMPED_SCAN_COVERAGE
        yield Page(index, size, text, is_scan=shows_much and not text, may_be_stamped_scan=is_covered)
        page.close()


def render(data: bytes, indices: Sequence[int]) -> Iterator[tuple[tuple[int, int], bytes]]:
    """Yields the size and the RGB bytes of some pages."""
    document = _open(data)
    for index in indices:
        page = _load_page(document, index)
        image = page.render(scale=_scale(page)).to_pil().convert("RGB")
        yield image.size, image.tobytes()
        page.close()


def _open(data: bytes) -> Any:
    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code == raw.FPDF_ERR_PASSWORD:
            raise MediaError("the document needs a password; send a copy without one") from None
        if error.err_code == raw.FPDF_ERR_SECURITY:
            raise MediaError(
                "the document is encrypted for certain readers; send a copy that is not"
            ) from None
        raise MediaError("the document is damaged: it cannot be opened") from None
    # PDFium would show the missing pages of a file that is cut short as blank, or an earlier revision of it.
    if _OBJECT_START.search(data, max(data.rfind(b"startxref"), data.rfind(b"%%EOF"), 0)):
        raise MediaError("the document is damaged: it is cut short")
    if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
        raise MediaError("the document is a dynamic XFA form, which is not supported; print it to a PDF")
    check_num_pages(len(document))
    document.init_forms()
    return document


def _load_page(document: Any, index: int) -> Any:
    try:
        page = document[index]
    except pypdfium2.PdfiumError:
        raise MediaError(f"the document is damaged: page {index + 1} cannot be read") from None
    if not 0 < page.get_width() * page.get_height() < math.inf:
        raise MediaError(f"the document is damaged: page {index + 1} has no area")
    return page


def _scale(page: Any) -> float:
    """Returns the pixels for each point of a page."""
    width, height = page.get_size()
    longer_side = max(width, height)
    wanted = max(_PIXELS_PER_POINT, _MIN_LONGER_SIDE / longer_side)
    return float(min(wanted, math.sqrt(MAX_PAGE_PIXELS / (width * height)), _MAX_SIDE / longer_side))


def _read_text(page: Any) -> str:
    """Returns the text that lies within a page's crop box."""
    text: str = page.get_textpage().get_text_bounded(errors="replace")
    if len(text) > MAX_TEXT_BYTES:
        raise MediaError(f"a page has more than the limit of {MAX_TEXT_BYTES:,} characters")
    return text.translate(_TEXT_REPLACEMENTS).strip()


def _read_annotations(document: Any, page: Any) -> Iterator[str]:
    """Yields what has been filled in or typed on a page, which its text layer lacks."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        if not annotation:
            continue
        subtype = raw.FPDFAnnot_GetSubtype(annotation)
        is_visible = not raw.FPDFAnnot_GetFlags(annotation) & _INVISIBLE_FLAGS
        if is_visible and subtype == raw.FPDF_ANNOT_FREETEXT:
            yield _read_string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
        elif is_visible and subtype == raw.FPDF_ANNOT_WIDGET and document.formenv:
            yield _read_field(document.formenv, annotation)
        raw.FPDFPage_CloseAnnot(annotation)


def _read_field(form: Any, widget: Any) -> str:
    """Returns a form field's name and value, or nothing if it is empty or not checked."""
    can_be_checked = raw.FPDFAnnot_GetFormFieldType(form, widget) in _CHECKED_FIELDS
    if can_be_checked and not raw.FPDFAnnot_IsChecked(form, widget):
        return ""
    name = _read_string(raw.FPDFAnnot_GetFormFieldAlternateName, form, widget)
    name = name or _read_string(raw.FPDFAnnot_GetFormFieldName, form, widget)
    value = _read_string(raw.FPDFAnnot_GetFormFieldValue, form, widget)
    # A list's value may be a code, such as "FR" for "France".
    options = range(raw.FPDFAnnot_GetOptionCount(form, widget))
    selected = [index for index in options if raw.FPDFAnnot_IsOptionSelected(form, widget, index)]
    value = (
        ", ".join(_read_string(raw.FPDFAnnot_GetOptionLabel, form, widget, each) for each in selected)
        or value
    )
    return f"{name}: {value}" if value else ""


def _read_string(function: Callable[..., int], *arguments: Any) -> str:
    """Calls a function that fills a buffer with UTF-16, and returns the size that it needs."""
    num_bytes = function(*arguments, None, 0)
    buffer = (ctypes.c_ushort * (num_bytes // 2))()
    function(*arguments, buffer, num_bytes)
    return "\n".join(bytes(buffer).decode("utf-16-le", "replace").rstrip("\0").splitlines())


def _measure_drawings(page: Any) -> tuple[float, int]:
    """Returns the share of a page that its pictures cover, and its number of shapes."""
    image_area = 0.0
    num_paths = 0
    for page_object in page.get_objects():
        num_paths += page_object.type == raw.FPDF_PAGEOBJ_PATH
        if page_object.type == raw.FPDF_PAGEOBJ_IMAGE:
            # Within a form XObject, bounds are not in the page's units.
            outermost = page_object
            while outermost.container:
                outermost = outermost.container
            left, bottom, right, top = outermost.get_bounds()
            image_area += (right - left) * (top - bottom)
    return image_area / (page.get_width() * page.get_height()), num_paths


def _has_unreadable_stream(document: Any, data: bytes) -> bool:
    """Returns whether a compressed stream gives nothing at all. PDFium shows such a page as blank."""
    is_encrypted = raw.FPDF_GetSecurityHandlerRevision(document) != -1
    if is_encrypted:
        return False
    if _ZEROED_STREAM.search(data):
        return True
    for match in _FLATE_STREAM.finditer(data):
        start = data[match.end() : match.end() + _STREAM_START_BYTES]
        try:
            zlib.decompressobj().decompress(start, 1)
        except zlib.error:
            if not start.lstrip().startswith(b"endstream"):
                return True
    return False
