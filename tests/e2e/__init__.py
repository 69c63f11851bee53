"""End-to-end tests, which call real server processes.

A server takes about ten seconds to start, so tests share them. Each subfolder's `conftest.py` starts one
server, which stops after the folder's last test. The files directly in this folder share the `pods` fixture.
Tests that kill or pause processes, or that need a server to themselves, are marked `slow`.
"""
