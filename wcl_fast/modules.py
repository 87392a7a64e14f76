"""The losses as modules. Each holds the options of its function, and checks them when it is built."""

import copy
from typing import Any, Self, Unpack

from torch import Tensor, nn

from wcl_fast import checks, options
from wcl_fast.checks import Scalar
from wcl_fast.losses import pairwise, softmax, supervised, towers
from wcl_fast.options import Common

_CHECKS: dict[str, Any] = {
    "temperature": checks.scalar,
    "tau_plus": lambda name, value: checks.at_least_zero(name, value, below=1),
    "beta": checks.at_least_zero,
    "margin": checks.at_least_zero,
    "negative_weight": checks.above,
    "gather_negatives": checks.flag,
    "difficulty": lambda name, value: checks.choice(name, value, softmax.DIFFICULTIES),
    "mining": lambda name, value: checks.choice(name, value, pairwise.MINING),
    "negatives": lambda name, value: checks.choice(name, value, pairwise.NEGATIVES),
}


class Loss(nn.Module):
    """Keeps each option as an attribute. An `nn.Parameter` is trained with the module; a leaf tensor is a buffer."""

    def __init__(self, common: Common, **own: Any) -> None:
        super().__init__()
        for name, value in own.items():
            _CHECKS[name](name, value)
        settings = own | options.complete(common)
        self._option_names = tuple(settings)
        for name, value in settings.items():
            if isinstance(value, Tensor) and not value.requires_grad and not isinstance(value, nn.Parameter):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def options(self) -> dict[str, Any]:
        """The keywords that the module passes to its function."""
        return {name: getattr(self, name) for name in self._option_names}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={_show(value)}" for name, value in self.options().items() if value is not None)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self.process_group)] = self.process_group  # a connection is shared, not copied
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__dict__, memo))
        return twin


def _show(value: object) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    return f"{type(value).__name__}({'...' if value.is_meta else format(value.item(), 'g')})"


class WCLLoss(Loss):
    """`wcl_loss` as a module."""

    def __init__(
        self, temperature: Scalar = 0.5, tau_plus: float = 0.1, difficulty: str = "similarity", **common: Unpack[Common]
    ) -> None:
        super().__init__(common, temperature=temperature, tau_plus=tau_plus, difficulty=difficulty)

    def forward(self, z1: Tensor, z2: Tensor, b1: Tensor, b2: Tensor) -> Tensor:
        return softmax.wcl_loss(z1, z2, b1, b2, **self.options())


class BiasAmplifyingLoss(Loss):
    """`bias_amplifying_loss` as a module."""

    def __init__(self, tau_plus: float = 0.1, negatives: str = "sum", **common: Unpack[Common]) -> None:
        super().__init__(common, tau_plus=tau_plus, negatives=negatives)

    def forward(self, b1: Tensor, b2: Tensor) -> Tensor:
        return pairwise.bias_amplifying_loss(b1, b2, **self.options())


class NTXentLoss(Loss):
    """`nt_xent_loss` as a module."""

    def __init__(self, temperature: Scalar = 0.5, **common: Unpack[Common]) -> None:
        super().__init__(common, temperature=temperature)

    def forward(self, z1: Tensor, z2: Tensor) -> Tensor:
        return softmax.nt_xent_loss(z1, z2, **self.options())


class DebiasedLoss(Loss):
    """`debiased_loss` as a module."""

    def __init__(
        self, temperature: Scalar = 0.5, tau_plus: float = 0.1, negative_weight: float = 1.0, **common: Unpack[Common]
    ) -> None:
        super().__init__(common, temperature=temperature, tau_plus=tau_plus, negative_weight=negative_weight)

    def forward(self, z1: Tensor, z2: Tensor) -> Tensor:
        return softmax.debiased_loss(z1, z2, **self.options())


class HardNegativeLoss(Loss):
    """`hard_negative_loss` as a module."""

    def __init__(
        self, temperature: Scalar = 0.5, tau_plus: float = 0.1, beta: float = 1.0, **common: Unpack[Common]
    ) -> None:
        super().__init__(common, temperature=temperature, tau_plus=tau_plus, beta=beta)

    def forward(self, z1: Tensor, z2: Tensor) -> Tensor:
        return softmax.hard_negative_loss(z1, z2, **self.options())


class NTLogisticLoss(Loss):
    """`nt_logistic_loss` as a module."""

    def __init__(self, temperature: Scalar = 0.5, mining: str = "all", **common: Unpack[Common]) -> None:
        super().__init__(common, temperature=temperature, mining=mining)

    def forward(self, z1: Tensor, z2: Tensor) -> Tensor:
        return pairwise.nt_logistic_loss(z1, z2, **self.options())


class MarginTripletLoss(Loss):
    """`margin_triplet_loss` as a module."""

    def __init__(self, margin: float = 0.4, mining: str = "all", **common: Unpack[Common]) -> None:
        super().__init__(common, margin=margin, mining=mining)

    def forward(self, z1: Tensor, z2: Tensor) -> Tensor:
        return pairwise.margin_triplet_loss(z1, z2, **self.options())


class InfoNCELoss(Loss):
    """`info_nce_loss` as a module."""

    def __init__(self, temperature: Scalar = 0.07, gather_negatives: bool = True, **common: Unpack[Common]) -> None:
        super().__init__(common, temperature=temperature, gather_negatives=gather_negatives)

    def forward(self, query: Tensor, key: Tensor, negatives: Tensor | None = None) -> Tensor:
        return towers.info_nce_loss(query, key, negatives, **self.options())


class SupConLoss(Loss):
    """`supcon_loss` as a module."""

    def __init__(self, temperature: Scalar = 0.1, **common: Unpack[Common]) -> None:
        super().__init__(common, temperature=temperature)

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        return supervised.supcon_loss(embeddings, labels, **self.options())
