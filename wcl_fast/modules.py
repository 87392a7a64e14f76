"""The losses as modules. Each holds the options of its function, and checks them when it is built.

What changes from batch to batch, such as `mask` or `guide`, goes to `forward` as a keyword.
"""

import copy
from collections.abc import Sequence
from typing import Any, Self, Unpack, cast

from torch import Tensor, nn

from wcl_fast._call import keywords, validation
from wcl_fast._call.keywords import Common
from wcl_fast.losses import bias_amplifying, cross_entropy, distillation, mined, softmax, supervised, towers
from wcl_fast.memory_bank import BankSize, bank_of
from wcl_fast.reference import PairWeight
from wcl_kernels.problem import Scalar


class Loss(nn.Module):
    """Keeps each option as an attribute. An `nn.Parameter` is trained with the module; a leaf tensor is a buffer."""

    def __init__(self, common: Common, **own: Any) -> None:
        super().__init__()
        for name, value in own.items():
            validation.option(name, value)
        settings = own | keywords.complete(common)
        self._option_names = tuple(settings)
        for name, value in settings.items():
            if isinstance(value, Tensor) and not value.requires_grad and not isinstance(value, nn.Parameter):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A module that was pickled before a common keyword existed gets its default."""
        missing = {name: value for name, value in keywords.DEFAULTS.items() if name not in state["_option_names"]}
        super().__setstate__(missing | state | {"_option_names": (*state["_option_names"], *missing)})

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
        return getattr(value, "__qualname__", repr(value))
    return f"{type(value).__name__}({'...' if value.is_meta else format(value.item(), 'g')})"


class WCLLoss(Loss):
    """`wcl_loss` as a module, with its arguments and shapes.

    >>> z1, z2, b1, b2 = torch.randn(4, 256, 128)
    >>> wcl_fast.WCLLoss(temperature=0.5, tau_plus=0.1)(z1, z2, b1, b2).shape
    torch.Size([])
    """

    def __init__(
        self, temperature: Scalar = 0.5, tau_plus: float = 0.1, difficulty: str = "similarity", **common: Unpack[Common]
    ) -> None:
        super().__init__(common, temperature=temperature, tau_plus=tau_plus, difficulty=difficulty)

    def forward(self, z1: Tensor, z2: Tensor, b1: Tensor, b2: Tensor, **per_batch: Any) -> Tensor:
        return softmax.wcl_loss(z1, z2, b1, b2, **self.options(), **per_batch)


class BiasAmplifyingLoss(Loss):
    """`bias_amplifying_loss` as a module, with its arguments and shapes.

    >>> wcl_fast.BiasAmplifyingLoss(tau_plus=0.0, negatives="mean")(torch.eye(4), torch.eye(4))
    tensor(-2.)
    """

    def __init__(self, tau_plus: float = 0.1, negatives: str = "sum", **common: Unpack[Common]) -> None:
        super().__init__(common, tau_plus=tau_plus, negatives=negatives)

    def forward(self, b1: Tensor, b2: Tensor, **per_batch: Any) -> Tensor:
        return bias_amplifying.bias_amplifying_loss(b1, b2, **self.options(), **per_batch)


class NTXentLoss(Loss):
    """`nt_xent_loss` as a module, or with a memory bank MoCo's loss. It takes the arguments of lightly's class.

    With a bank, the anchors are the B rows of `z1`, their positives are those of `z2`, and only the bank's rows are
    negatives. The finite rows of `z2` then join the bank, if `z1` gets a gradient. Of the per-sample keywords, only
    `mask` applies.

    Args:
        temperature: t, a number or a tensor with one element, which may be learnt.
        memory_bank_size: 0 for no bank, (K, D) for K rows of width D, or K to take the first batch's width.
        gather_distributed: Draw the negatives from every rank, or fill the bank from every rank.
        persistent_bank: Put the bank and its position into the state dict, so that a resumed run goes on with them.
        pair_weight: A function that gives each negative's exponential a weight: see `wcl_fast.op`.
        **common: `reduction`, `backend` and the other keywords listed in `wcl_fast`.

    Example:
        >>> wcl_fast.NTXentLoss(temperature=0.5)(torch.eye(4), torch.eye(4), ids=torch.tensor([7, 7, 8, 9]))
        tensor(0.5135)
        >>> moco = wcl_fast.NTXentLoss(0.1, memory_bank_size=(4096, 128))
        >>> moco(torch.randn(32, 128, requires_grad=True), torch.randn(32, 128)).backward()
        >>> moco.memory_bank.bank_ptr
        tensor([32])
    """

    def __init__(
        self,
        temperature: Scalar = 0.5,
        memory_bank_size: BankSize = 0,
        gather_distributed: bool = False,
        *,
        persistent_bank: bool = False,
        pair_weight: PairWeight = None,
        **common: Any,
    ) -> None:
        common["gather_distributed"] = gather_distributed
        super().__init__(cast(Common, common), temperature=temperature, pair_weight=pair_weight)
        self.memory_bank = bank_of(memory_bank_size, persistent=persistent_bank)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "memory_bank"):  # pickled by release 0.1
            self.memory_bank = None

    def forward(self, z1: Tensor, z2: Tensor, **per_batch: Any) -> Tensor:
        if self.memory_bank is None:
            return softmax.nt_xent_loss(z1, z2, **self.options(), **per_batch)
        return self.memory_bank.loss(z1, z2, self.options(), per_batch)


class DebiasedLoss(Loss):
    """`debiased_loss` as a module, with its arguments and shapes.

    >>> wcl_fast.DebiasedLoss(tau_plus=0.1)(torch.eye(4), torch.eye(4))
    tensor(0.2115)
    """

    def __init__(
        self,
        temperature: Scalar = 0.5,
        tau_plus: float = 0.1,
        negative_weight: float = 1.0,
        *,
        pair_weight: PairWeight = None,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(
            common, temperature=temperature, tau_plus=tau_plus, negative_weight=negative_weight, pair_weight=pair_weight
        )

    def forward(self, z1: Tensor, z2: Tensor, **per_batch: Any) -> Tensor:
        return softmax.debiased_loss(z1, z2, **self.options(), **per_batch)


class HardNegativeLoss(Loss):
    """`hard_negative_loss` as a module, with its arguments and shapes.

    >>> criterion = wcl_fast.HardNegativeLoss(beta=torch.tensor(1.0))
    >>> criterion.beta.fill_(0.5)  # a step of its schedule
    tensor(0.5000)
    >>> criterion(*torch.randn(2, 256, 128)).shape
    torch.Size([])
    """

    def __init__(
        self, temperature: Scalar = 0.5, tau_plus: float = 0.1, beta: Scalar = 1.0, **common: Unpack[Common]
    ) -> None:
        super().__init__(common, temperature=temperature, tau_plus=tau_plus, beta=beta)

    def forward(self, z1: Tensor, z2: Tensor, **per_batch: Any) -> Tensor:
        return softmax.hard_negative_loss(z1, z2, **self.options(), **per_batch)


class NTLogisticLoss(Loss):
    """`nt_logistic_loss` as a module, with its arguments and shapes.

    >>> wcl_fast.NTLogisticLoss(temperature=0.5)(torch.eye(4), torch.eye(4))
    tensor(0.8201)
    """

    def __init__(self, temperature: Scalar = 0.5, mining: str = "all", **common: Unpack[Common]) -> None:
        super().__init__(common, temperature=temperature, mining=mining)

    def forward(self, z1: Tensor, z2: Tensor, **per_batch: Any) -> Tensor:
        return mined.nt_logistic_loss(z1, z2, **self.options(), **per_batch)


class MarginTripletLoss(Loss):
    """`margin_triplet_loss` as a module, with its arguments and shapes.

    >>> wcl_fast.MarginTripletLoss(margin=1.25, mining="semi_hard")(torch.eye(4), torch.eye(4))
    tensor(0.2500)
    """

    def __init__(self, margin: float = 0.4, mining: str = "all", **common: Unpack[Common]) -> None:
        super().__init__(common, margin=margin, mining=mining)

    def forward(self, z1: Tensor, z2: Tensor, **per_batch: Any) -> Tensor:
        return mined.margin_triplet_loss(z1, z2, **self.options(), **per_batch)


class InfoNCELoss(Loss):
    """`info_nce_loss` as a module, with its arguments and shapes.

    >>> query, key, hard_negatives = torch.randn(64, 32), torch.randn(64, 32), torch.randn(64, 5, 32)
    >>> wcl_fast.InfoNCELoss(temperature=0.05, reduction="none")(query, key, hard_negatives).shape
    torch.Size([64])
    """

    def __init__(
        self,
        temperature: Scalar = 0.07,
        gather_negatives: bool = True,
        *,
        in_batch: bool = True,
        normalize: bool = True,
        pair_weight: PairWeight = None,
        **common: Unpack[Common],
    ) -> None:
        forms = {"in_batch": in_batch, "normalize": normalize, "pair_weight": pair_weight}
        super().__init__(common, temperature=temperature, gather_negatives=gather_negatives, **forms)

    def forward(self, query: Tensor, key: Tensor, negatives: Tensor | None = None, **per_batch: Any) -> Tensor:
        return towers.info_nce_loss(query, key, negatives, **self.options(), **per_batch)


class CrossEntropyLoss(Loss):
    """`cross_entropy_loss` as a module, with its arguments and shapes. The bias and the ids go to `forward`.

    >>> users, items = torch.randn(64, 32), torch.randn(1000, 32)
    >>> wcl_fast.CrossEntropyLoss(reduction="none")(users, items, torch.randint(1000, (64,))).shape
    torch.Size([64])
    """

    def __init__(
        self,
        temperature: Scalar = 0.07,
        *,
        normalize: bool = True,
        label_smoothing: float = 0.0,
        ignore_index: int = -100,
        gather_candidates: bool = True,
        **common: Unpack[Common],
    ) -> None:
        targets = {"label_smoothing": label_smoothing, "ignore_index": ignore_index}
        super().__init__(
            common, temperature=temperature, normalize=normalize, **targets, gather_candidates=gather_candidates
        )

    def forward(self, anchors: Tensor, candidates: Tensor, target: Tensor, **per_batch: Any) -> Tensor:
        return cross_entropy.cross_entropy_loss(anchors, candidates, target, **self.options(), **per_batch)


class DistillationLoss(Loss):
    """`distillation_loss` as a module, with its arguments and shapes.

    >>> student, teacher = torch.randn(2, 64, 32), torch.randn(2, 64, 384)
    >>> wcl_fast.DistillationLoss(teacher_temperature=0.02)(*student, tuple(teacher)).shape
    torch.Size([])
    """

    def __init__(
        self,
        temperature: Scalar = 0.07,
        *,
        teacher_temperature: Scalar | None = None,
        normalize: bool = True,
        gather_candidates: bool = True,
        **common: Unpack[Common],
    ) -> None:
        temperatures = {"temperature": temperature, "teacher_temperature": teacher_temperature}
        super().__init__(common, **temperatures, normalize=normalize, gather_candidates=gather_candidates)

    def forward(self, anchors: Tensor, candidates: Tensor, teacher: Sequence[Tensor]) -> Tensor:
        return distillation.distillation_loss(anchors, candidates, teacher, **self.options())


class SupConLoss(Loss):
    """`supcon_loss` as a module, with its arguments and shapes.

    >>> wcl_fast.SupConLoss(temperature=0.1)(torch.ones(3, 8), torch.tensor([0, 0, 1]))  # log 2
    tensor(0.6931)
    """

    def __init__(self, temperature: Scalar = 0.1, **common: Unpack[Common]) -> None:
        super().__init__(common, temperature=temperature)

    def forward(self, embeddings: Tensor, labels: Tensor | None = None, **per_batch: Any) -> Tensor:
        return supervised.supcon_loss(embeddings, labels, **self.options(), **per_batch)
