"""NVIDIA GPUs: cuBLAS for plain products, flash-attn where it can, and Triton for the rest."""
