"""Gradient caching (Gao et al., 2021): a whole batch's gradient in the memory of one micro-batch.

The *first run* embeds each micro-batch and drops its graph. The embeddings then leave one autograd node, whose inputs
are the encoders' parameters. Its backward is the *replay*: it runs each micro-batch again, passes on that
micro-batch's share of the embeddings' gradient, and returns the parameters' summed gradients to autograd.
"""

from wcl_fast.caching.api import cached_backward, cached_loss
from wcl_fast.caching.inputs import MicroBatch

__all__ = ["MicroBatch", "cached_backward", "cached_loss"]
