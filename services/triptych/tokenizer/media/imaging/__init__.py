"""Decodes an image file to the pixels that a viewer shows: upright, opaque, 8-bit sRGB.

`header` finds a file's size and what decoding it will cost. `decoder` decodes it, with `loader` to read the
file, `colors` to convert it and `background` to choose what shows through transparency. `worker` runs the
decoder in a subprocess, for the files that would hold up a thread.

Pillow reads most files. `tiff`, `psd` and `bmp` read the variants that it refuses or misreads.
"""
