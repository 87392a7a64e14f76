"""Checking and timing the kernels on a GPU: `python -m bench.qualify`."""
