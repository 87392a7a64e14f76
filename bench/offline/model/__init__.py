"""A model that estimates a compiled kernel's time on an H100, from its machine code (SASS).

`sass` decodes the instructions, `trace` unrolls one warp's path, `sm` runs that on one multiprocessor, and `launch`
spreads the programs over the chip. `validate` compares the result with published timings.
"""
