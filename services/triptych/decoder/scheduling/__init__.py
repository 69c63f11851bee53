"""Decides what each step computes, in integers only: no tensors, clock or I/O. Start at `scheduler.py`."""
