"""Writes small PDF files, object by object."""

import io

from PIL import Image

RED_CORNER = "1 0 0 rg 0 150 50 50 re f 0 g "
"""Draws a red square in the upper left corner of a page of the default size."""


def text(string, x=20, y=100, size=12):
    """Returns the operators that write a line, in a font that is not embedded."""
    return f"BT /F1 {size} Tf {x} {y} Td ({string}) Tj ET "


def pdf(*pages, catalog="", trailer="", objects=()):
    """Each page is its operators, or a pair of those and further entries. `objects` are numbered from 4."""
    first_page = 4 + len(objects)
    kids = " ".join(f"{first_page + 2 * index} 0 R" for index in range(len(pages)))
    bodies = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} /MediaBox [0 0 300 200] >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>",
        *objects,
    ]
    for page in pages:
        operators, entries = (page, "") if isinstance(page, str) else page
        resources = "/Resources << /Font << /F1 3 0 R >> >>"
        bodies.append(
            f"<< /Type /Page /Parent 2 0 R {resources} /Contents {len(bodies) + 2} 0 R {entries} >>"
        )
        bodies.append(f"<< /Length {len(operators)} >>\nstream\n{operators}\nendstream")
    file = "%PDF-1.7\n"
    table = f"xref\n0 {len(bodies) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(bodies, 1):
        table += f"{len(file):010} 00000 n \n"
        file += f"{number} 0 obj\n{body}\nendobj\n"
    end = f"trailer\n<< /Size {len(bodies) + 1} /Root 1 0 R {trailer} >>\nstartxref\n{len(file)}\n%%EOF\n"
    return (file + table + end).encode("cp1252")


def of_texts(*texts):
    return pdf(*map(text, texts))


def with_password():
    keys = f"/O <{'11' * 32}> /U <{'22' * 32}>"
    encryption = f"<< /Filter /Standard /V 1 /R 2 /P -4 {keys} >>"
    return pdf(text("secret"), objects=[encryption], trailer="/Encrypt 4 0 R /ID [<00> <00>]")


def filled_form():
    """Returns a form whose values have no appearance of their own, as many programs save one."""
    widget = "/Type /Annot /Subtype /Widget /F 4"
    name = f"<< {widget} /FT /Tx /T (Name) /V (Lighthouse) /Rect [150 20 290 60] /DA (/F1 20 Tf 0 g) >>"
    unchecked = f"<< {widget} /FT /Btn /T (Agreed) /V /Off /AS /Off /Rect [10 10 20 20] >>"
    country = (
        f"<< {widget} /FT /Ch /Ff 131072 /T (Country) /V (FR) /Opt [[(FR) (France)]] /Rect [30 9 99 29] >>"
    )
    form = "/AcroForm << /Fields [4 0 R 5 0 R 6 0 R] /NeedAppearances true /DR << /Font << /F1 3 0 R >> >> >>"
    return pdf(
        (text("Form"), "/Annots [4 0 R 5 0 R 6 0 R]"), objects=[name, unchecked, country], catalog=form
    )


def scanned(images, file_format="PDF", **options):
    """Returns a PDF or a TIFF with a page for each picture."""
    buffer = io.BytesIO()
    images[0].save(buffer, file_format, save_all=True, append_images=images[1:], **options)
    return buffer.getvalue()


def scan_of(color):
    return Image.new("RGB", (300, 200), color)


INLINE_SCAN = "q 300 0 0 200 0 0 cm BI /W 1 /H 1 /CS /G /BPC 8 /F /AHx ID 80> EI Q "
"""Covers a page with a picture."""
