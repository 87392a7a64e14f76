"""The maths of each loss, and the two back ends that run it: `tiled` in PyTorch, and `gpu` in Triton.

`backend` is the contract between a call and either of them. Only `gpu` loads Triton.
"""
