"""InfoNCE's log-Q correction, which subtracts log p_j from every logit.

For the negatives that is a candidate weight of 1/p_j. The positive's share multiplies the anchor's whole sum by p_i,
so it can be applied to the finished loss.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from wcl_fast._call import validation
from wcl_fast._call.call import Call
from wcl_fast._call.validation import Names
from wcl_kernels import op
from wcl_kernels.problem import Inputs

LARGE_LOSS = 40.0  # from here, exp(loss) − 1 is exp(loss) even in float64


def check(names: Names, inputs: Inputs, probability: Tensor) -> None:
    validation.tensors(names, inputs)
    validation.weight_values(names, inputs)
    names, inputs = names._replace(weights="sampling_probability"), inputs._replace(weights=probability)
    validation.tensors(names, inputs)
    validation.weight_values(names, inputs, may_be_zero=False)


def names_of_weights(names: Names, inputs: Inputs) -> Names:
    """What errors call the result of `weights`."""
    return names._replace(weights=f"{1 if inputs.weights is None else names.weights} / sampling_probability")


def weights(inputs: Inputs, probability: Tensor) -> Tensor:
    """The call's candidate weights over the probabilities. Either of the two may stop short of the negatives."""
    double = any(x is not None and x.dtype == torch.float64 for x in inputs.main())
    inverse = probability.detach().to(torch.float64 if double else torch.float32).reciprocal()
    if inputs.weights is None:
        return inverse
    length = max(len(inverse), len(inputs.weights))
    one, two = (F.pad(x.to(inverse.dtype), (0, length - len(x)), value=1) for x in (inverse, inputs.weights))
    return one * two


def corrected(call: Call, losses: Tensor, probability: Tensor) -> Tensor:
    """From log(1 + G/e) to log(1 + p·G/e), where e is the positive's exponential."""
    own = probability.detach()[: losses.shape[1]].to(losses.dtype)
    own = own.where((own > 0) & own.isfinite(), math.nan)  # also a copy, so the caller may change the original
    own = own if call.inputs.mask is None else own.where(call.inputs.mask, 1)
    small = (own * losses.clamp_max(LARGE_LOSS).expm1()).log1p()
    return small.where(losses < LARGE_LOSS, op.softplus(losses + own.log()))
