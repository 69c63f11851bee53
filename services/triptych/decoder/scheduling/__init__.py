"""Decides what each step computes. Integers only: no tensors, clock or I/O."""
