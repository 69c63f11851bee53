"""Writers of the TIFF, PSD, BMP and PNG variants that Pillow cannot write. Their bytes never vary."""

import struct
import zlib

import numpy as np

from support.image_files import png_chunk

WHITE_IS_ZERO, GRAY, RGB, PALETTE, CMYK, YCBCR, LAB = 0, 1, 2, 3, 5, 6, 8
PREMULTIPLIED, STRAIGHT = 1, 2
PSD_BITMAP, PSD_GRAY, PSD_RGB, PSD_CMYK, PSD_MULTICHANNEL = 0, 1, 3, 4, 7


def tiff(samples, photometric, *, planar=False, order="<", deflate=False, tile=0, extra=None, tags=None):
    """Returns a TIFF of [height, width, channels] samples. With `deflate`, it uses their type's predictor."""
    height, width, num_channels = samples.shape
    segment_height, segment_width = (tile, tile) if tile else (5, width)
    if tile:
        samples = np.pad(samples, [(0, -height % tile), (0, -width % tile), (0, 0)])
    planes = np.split(samples, num_channels, axis=2) if planar else [samples]
    segments = [
        _tiff_segment(plane[top : top + segment_height, left : left + segment_width], order, deflate)
        for plane in planes
        for top in range(0, height, segment_height)
        for left in range(0, width, segment_width)
    ]
    lengths = [len(segment) for segment in segments]
    offsets = (8 + np.cumsum([0, *lengths[:-1]])).tolist()
    entries = {
        256: [width],
        257: [height],
        258: [8 * samples.itemsize] * num_channels,
        259: [8 if deflate else 1],
        262: [photometric],
        277: [num_channels],
        284: [2 if planar else 1],
        339: [{"u": 1, "i": 2, "f": 3}[samples.dtype.kind]] * num_channels,
    }
    entries |= (
        {322: [tile], 323: [tile], 324: offsets, 325: lengths}
        if tile
        else {273: offsets, 278: [5], 279: lengths}
    )
    if deflate:
        entries[317] = [3 if samples.dtype.kind == "f" else 2]
    if extra is not None:
        entries[338] = [extra]
    entries |= tags or {}

    body = b"".join(segments)
    directory = struct.pack(f"{order}H", len(entries))
    for tag, values in sorted(entries.items()):
        is_long = tag in (273, 279, 324, 325)
        packed = struct.pack(f"{order}{len(values)}{'I' if is_long else 'H'}", *values)
        field = packed.ljust(4, b"\0")
        if len(packed) > 4:
            field = struct.pack(f"{order}I", 8 + len(body))
            body += packed
        directory += struct.pack(f"{order}HHI", tag, 4 if is_long else 3, len(values)) + field
    signature = b"II*\0" if order == "<" else b"MM\0*"
    return signature + struct.pack(f"{order}I", 8 + len(body)) + body + directory + bytes(4)


def _tiff_segment(samples, order, deflate):
    height, _, num_channels = samples.shape
    if deflate and samples.dtype.kind == "f":
        big_endian = samples.astype(samples.dtype.newbyteorder(">"), order="C").view("u1")
        by_significance = big_endian.reshape(height, -1, samples.itemsize).transpose(0, 2, 1)
        samples = by_significance.reshape(height, -1, num_channels)
    if deflate:
        samples = np.diff(samples, axis=1, prepend=np.zeros_like(samples[:, :1]))
    data = samples.astype(samples.dtype.newbyteorder(order)).tobytes()
    return zlib.compress(data, level=0) if deflate else data


def psd(samples, color_mode, *, packbits=False, num_layers=0, resources=None):
    """Returns a PSD of [height, width, channels] samples. Negative `num_layers` means it has transparency."""
    height, width, num_channels = samples.shape
    is_bitmap = color_mode == PSD_BITMAP
    planes = samples.transpose(2, 0, 1).astype(samples.dtype.newbyteorder(">"))
    rows = [(np.packbits(row) if is_bitmap else row).tobytes() for plane in planes for row in plane]
    if packbits:
        rows = [b"".join(b"\0" + bytes([byte]) for byte in row) for row in rows]
        rows.insert(0, struct.pack(f">{len(rows)}H", *map(len, rows)))
    blocks = [
        b"8BIM" + struct.pack(">HxxI", resource_id, len(data)) + data + bytes(len(data) % 2)
        for resource_id, data in (resources or {}).items()
    ]
    sections = [b"", b"".join(blocks), struct.pack(">Ih", 2, num_layers) if num_layers else b""]
    depth = 1 if is_bitmap else 8 * samples.itemsize
    header = b"8BPS" + struct.pack(">H6xHIIHH", 1, num_channels, height, width, depth, color_mode)
    header += b"".join(struct.pack(">I", len(section)) + section for section in sections)
    return header + struct.pack(">H", packbits) + b"".join(rows)


def bmp(words, *, masks=None, palette=b"", top_down=False):
    """Returns a BMP of [height, width] pixels, each an index or the bit fields of the four `masks`."""
    height, width = words.shape
    rows = [row.tobytes() + bytes(-row.nbytes % 4) for row in (words if top_down else words[::-1])]
    table = struct.pack("<4I", *masks) if masks else palette
    header = struct.pack(
        "<IiiHHI12xI4x",
        56 if masks else 40,
        width,
        -height if top_down else height,
        1,
        8 * words.itemsize,
        3 if masks else 0,
        len(palette) // 4,
    )
    offset = 14 + len(header) + len(table)
    pixels = b"".join(rows)
    return b"BM" + struct.pack("<I4xI", offset + len(pixels), offset) + header + table + pixels


def png(samples, color_type, *chunks):
    """Returns an 8-bit PNG of [height, width, channels] samples, with `chunks` before its pixels."""
    height, width, _ = samples.shape
    header = png_chunk(b"IHDR", struct.pack(">IIBB3x", width, height, 8, color_type))
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in samples), level=0)
    return b"".join(
        [b"\x89PNG\r\n\x1a\n", header, *chunks, png_chunk(b"IDAT", pixels), png_chunk(b"IEND", b"")]
    )


def icon(embedded_png):
    return struct.pack("<3H4B2H2I", 0, 1, 1, 16, 16, 0, 0, 1, 32, len(embedded_png), 22) + embedded_png
