"""The Triton back end for NVIDIA GPUs. Only `runs` can be imported without Triton."""
