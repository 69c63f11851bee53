"""The tuned CPU back end: Numba kernels over float32 activations and weights of 16 bits or fewer.

`backend` turns each call into a command in a `command_buffer`, and `thread_pool` runs a whole buffer
without the GIL. A command is split into tasks, each of which one thread computes.

`gemm` multiplies in `microkernel` and `attention` in `paged_gemm`, which add one term after another.
A token's result therefore has the same bits in any batch, any chunk and any number of threads.

Matrix multiplication uses BLIS's terms. In C[m, n] = A[m, k] @ B[k, n], A holds activations and B weights:

- A *tile* is the MR x NR part of C that the microkernel accumulates in registers.
- A *panel* is NR columns of B, packed as [k, NR] so that the microkernel reads it in order.
- A task takes *mc* rows of A, and *kc* rows of a panel are converted to float32 at a time.

A *lane* is one of the LANES floats of a SIMD vector, and a *word* is one int64 of shared state or operands.
"""
