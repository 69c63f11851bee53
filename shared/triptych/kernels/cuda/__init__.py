"""The back end for NVIDIA GPUs: cuBLAS for plain GEMMs, flash-attn where it applies, Triton for the rest."""
