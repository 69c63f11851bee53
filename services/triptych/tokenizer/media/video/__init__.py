"""Reads the frames of a video as a player shows them.

`reader` runs in a subprocess, lists a file's frames as a `Track` and decodes some. `sampling` chooses which.
`files` joins the two for a request.
"""
