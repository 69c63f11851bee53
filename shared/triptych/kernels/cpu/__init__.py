"""The tuned CPU back end: Numba kernels over float32 activations and weights that stay 16 bits wide.

`backend` records kernel calls as a program; `pool` runs a whole program on its threads without the GIL.
`linear` and `attention` do their sums in `tile`, one term after another, so that a row's result never
depends on the batch, the chunk or the number of threads.
"""
