"""The Triton back end for NVIDIA GPUs. Only `runs` and `capture` can be imported without Triton."""
