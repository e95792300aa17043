"""Distil an nnU-Net into a tiny DPU-Net and run it on a CPU."""

# Every Python process of the environment imports this file (see `_register`), so it imports nothing.
__version__ = "0.4.0"
