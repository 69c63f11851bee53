"""Pages look as a viewer shows them. The subprocess's jobs are called directly."""

import numpy as np
import pytest
from PIL import Image

from support import pdf_files
from support.pdf_files import RED_CORNER, pdf, scan_of, scanned, text
from triptych.tokenizer.media.documents import pdf as pdf_reader
from triptych.tokenizer.media.documents import tiff as tiff_reader
from triptych.tokenizer.media.documents.pages import choose_pages, format_pages
from triptych.tokenizer.media.workers import MediaError

RED = (255, 0, 0)


def show(data, choice=""):
    """Returns the chosen pages, and their pictures."""
    reader, options = (pdf_reader, ()) if b"%PDF" in data[:100] else (tiff_reader, (10**8,))
    _, *pages = reader.read(data, choice, *options)
    pictures = reader.render(data, [page.index for page in pages], *options)
    images = [Image.frombytes("RGB", size, pixels) for size, pixels in pictures]
    assert [image.size for image in images] == [page.size for page in pages]
    return pages, images


def ink(image, box):
    """Returns the number of dark pixels in a box of a page that is 300 points wide."""
    return int(
        (np.asarray(image.crop([round(side * image.width / 300) for side in box]).convert("L")) < 100).sum()
    )


def test_pages_are_turned_cropped_and_of_their_own_sizes():
    content = RED_CORNER + text("Café", 10, 120) + text("margin", 200, 20)
    entries = ("", "/Rotate 90", "/CropBox [0 100 100 200]", "/MediaBox [0 0 14400 14400]")
    pages, (plain, turned, cropped, huge) = show(pdf(*((content, each) for each in entries)))
    assert [page.text.split() for page in pages[:3]] == [["Café", "margin"], ["Café", "margin"], ["Café"]]
    assert (plain.size, turned.size, cropped.size) == ((1024, 683), (683, 1024), (1024, 1024))
    assert plain.getpixel((9, 9)) == turned.getpixel((674, 9)) == cropped.getpixel((500, 500)) == RED
    assert huge.width == huge.height < 2100
    assert ink(plain, (10, 68, 40, 82)) > 100


def test_a_filled_form_has_its_values_in_the_picture_and_the_text():
    [page], [image] = show(pdf_files.filled_form())
    assert page.text == "Form\nName: Lighthouse\nCountry: France"
    assert ink(image, (152, 142, 288, 178)) > 500


def test_a_scan_is_told_from_a_blank_page_and_from_one_with_text():
    pages, _ = show(pdf(pdf_files.INLINE_SCAN, "", pdf_files.INLINE_SCAN + text("read")))
    assert [page.is_scan for page in pages] == [True, False, False]


@pytest.mark.parametrize(
    ("file_format", "options"),
    [("PDF", {}), ("TIFF", {}), ("TIFF", {"compression": "tiff_lzw"}), ("TIFF", {"big_tiff": True})],
)
def test_chosen_pages_of_a_scan(file_format, options):
    data = scanned([scan_of(color) for color in ("red", "lime", "blue")], file_format, **options)
    pages, images = show(data, "3, 1")
    assert [(page.index, page.is_scan) for page in pages] == [(0, True), (2, True)]
    assert images[0].getpixel((9, 9)) == pytest.approx(RED, abs=2)
    assert images[1].getpixel((9, 9)) == pytest.approx((0, 0, 255), abs=2)


def test_a_fax_gets_square_pixels_on_every_page():
    data = scanned([Image.new("1", (400, 100), 1)] * 2, "TIFF", compression="group4", dpi=(200, 100))
    assert [image.size for image in show(data)[1]] == [(400, 200)] * 2


def test_bytes_before_the_header_and_a_wrong_table_are_passed_over_as_by_a_viewer():
    data = pdf_files.of_texts("one", "two")
    for variant in (
        b"\xef\xbb\xbf\n" + data,
        data.replace(b"startxref\n", b"startxref\n1"),
        data + bytes(5000),
        data[:-6],
    ):
        assert [page.text for page in show(variant)[0]] == ["one", "two"]


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (pdf_files.with_password, "needs a password"),
        (lambda: b"%PDF-1.7\nnothing", "damaged"),
        (lambda: pdf_files.of_texts("one", "two", "three")[:-400], "damaged"),
        (lambda: pdf_files.of_texts("one").replace(b"/Count 1", b"/Count 2"), "damaged: page 2"),
        (lambda: pdf_files.of_texts("one") + b"5 0 obj\n<< /Length 40 >>\nstream\nBT", "cut short"),
        (
            lambda: pdf("\0" * 40).replace(b"/Length", b"/Filter /FlateDecode /Length"),
            "damaged: page 1",
        ),
        (lambda: scanned([scan_of("red")] * 3, "TIFF")[:250_000], "damaged"),
        (lambda: scanned([scan_of("red")] * 3, "TIFF")[:-5000], "page 3: .*damaged"),
    ],
)
def test_what_cannot_be_shown_whole_is_refused(make, problem):
    with pytest.raises(MediaError, match=problem):
        show(make())


def test_a_choice_of_pages():
    assert choose_pages(" 7, 1-3,2 ,9-", 10) == [0, 1, 2, 6, 8, 9]
    assert format_pages([0, 1, 2, 6, 8, 9]) == "1-3,7,9-10"
    for choice in ("0", "11", "3-2", "9-11", "one", "1,,2"):
        with pytest.raises(MediaError, match=r"^pages"):
            choose_pages(choice, 10)
