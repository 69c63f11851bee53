"""Reads the pages of a PDF or a TIFF as a viewer shows them, and a PDF's text.

`pdf` and `tiff` run in a subprocess. `pages` reads a request's choice of pages, and `files` joins them all.
"""
