"""Each loss in plain PyTorch, as fast as we can write it. The benchmarks, the demo and `python -m wcl_fast` race these.

They have the losses' default options and multiply in the inputs' dtype. They build no mask, work in place where
autograd allows, and subtract no maximum before an exponential, so they are not for low temperatures.
`wcl_fast.reference` has the careful formulas.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

TEMPERATURE, TAU_PLUS, MARGIN = 0.5, 0.1, 0.4


def _unit_views(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The stacked unit rows, and each one's cosine to its positive."""
    z = F.normalize(torch.cat([first, second]))
    return z, (z * z.roll(len(first), 0)).sum(1, dtype=torch.float32)


def _leave_out(matrix: Tensor, neutral: float, views: int = 2) -> Tensor:
    """Overwrite the pairs within one sample. What follows must have a derivative of 0 at `neutral`."""
    samples = len(matrix) // views
    if torch.compiler.is_compiling():  # the compiler fuses a comparison of indices, and stores no mask
        rows, columns = (torch.arange(size, device=matrix.device) for size in matrix.shape)
        own = rows[:, None] == columns if views == 1 else rows[:, None] % samples == columns % samples
        return matrix.masked_fill(own, neutral)
    matrix.detach().view(views, samples, views, -1).diagonal(0, 1, 3).fill_(neutral)
    return matrix


def _exponentials(logits: Tensor, views: int = 2) -> Tensor:
    """Of the negatives, and 0 elsewhere. float16 is too narrow for them."""
    return _leave_out(logits.float() if logits.dtype == torch.float16 else logits, -math.inf, views).exp_()


def _sum(values: Tensor, dim: int = 1) -> Tensor:
    """Widening first would cost the backward pass another matrix, so only float16, which could overflow, does."""
    return values.sum(dim, dtype=torch.float32 if values.dtype == torch.float16 else None).float()


def _cross_entropy(total: Tensor, positive_logit: Tensor) -> Tensor:
    return F.softplus(total.log() - positive_logit).mean()


def _debiased(total: Tensor, positive: Tensor) -> Tensor:
    n, p = len(total) - 2, (positive / TEMPERATURE).exp()
    corrected = (total - TAU_PLUS * n * p) / (1 - TAU_PLUS)
    return (corrected.clamp_min(n * math.exp(-1 / TEMPERATURE)) / p).log1p().mean()


def _scores(z: Tensor) -> Tensor:
    return _exponentials((z / TEMPERATURE) @ z.T)


def _distances(z: Tensor) -> Tensor:
    """Half of 2 − 2·cos, which is the same once a row is normalised."""
    return _leave_out(torch.addmm(z.new_ones(()), z, z.T, alpha=-1), 0)


def _wcl_sums_for_compiler(z: Tensor, b1: Tensor, b2: Tensor, difficulty: str) -> Tensor:
    """Written so, the compiler stores three matrices. From the eager steps it makes four, and is slower."""
    cos = z @ z.T
    e = _leave_out((cos / TEMPERATURE).exp(), 0)
    with torch.no_grad():
        b = F.normalize(torch.cat([b1, b2]))
        if difficulty == "similarity":
            u, v = e, _leave_out((b @ b.T).div_(TEMPERATURE).exp_(), 0)
        else:
            u, v = (_leave_out(2 - 2 * each, 0) for each in (cos, b @ b.T))
        u, v = F.normalize(u), F.normalize(v)
        weights = u.div_(v.add_(u).add_(1e-6)).add_(1)
    return (weights * e).sum(1, dtype=torch.float32)


def wcl_loss(z1: Tensor, z2: Tensor, b1: Tensor, b2: Tensor, difficulty: str = "similarity") -> Tensor:
    z, positive = _unit_views(z1, z2)
    if torch.compiler.is_compiling():
        return _debiased(_wcl_sums_for_compiler(z, b1, b2, difficulty), positive)
    e = _scores(z)
    with torch.no_grad():
        b = F.normalize(torch.cat([b1, b2]))
        u, v = (e, _scores(b)) if difficulty == "similarity" else (_distances(z), _distances(b))
        # 1 + û / (û + v̂ + 1e-6) for the normalised rows, multiplied through by the length of u and written over v
        u_length, v_length = (torch.linalg.vector_norm(x, dim=1, keepdim=True) for x in (u, v))
        divisor = torch.addcmul(u, v, u_length / v_length, out=v).add_(1e-6 * u_length)
        weights = torch.addcdiv(u.new_ones(()), u, divisor, out=v)
        del u
    return _debiased(_sum(weights * e), positive)


def bias_amplifying_loss(b1: Tensor, b2: Tensor, negatives: str = "sum") -> Tensor:
    """A sum of cosines is one product with the sum of the rows, so this needs no matrix."""
    b, positive = _unit_views(b1.float(), b2.float())
    n, near = len(b) - 2, 2 - 2 * positive
    far = 2 * n - 2 * (b @ b.sum(0) - 1 - positive)
    return (near - (far - TAU_PLUS * n * near) / ((1 - TAU_PLUS) * (n if negatives == "mean" else 1))).mean()


def nt_xent_loss(z1: Tensor, z2: Tensor) -> Tensor:
    z, positive = _unit_views(z1, z2)
    return _cross_entropy(_sum(_scores(z)), positive / TEMPERATURE)


def debiased_loss(z1: Tensor, z2: Tensor) -> Tensor:
    z, positive = _unit_views(z1, z2)
    return _debiased(_sum(_scores(z)), positive)


def hard_negative_loss(z1: Tensor, z2: Tensor) -> Tensor:
    z, positive = _unit_views(z1, z2)
    e = _scores(z)
    squares = torch.linalg.vector_norm(e, dim=1).float().square()  # β = 1
    return _debiased((len(z) - 2) * squares / _sum(e), positive)


def _semi_hard(z: Tensor, positive: Tensor) -> Tensor:
    """Each anchor's cosine to its mined negative."""
    with torch.no_grad():
        cos = _leave_out(z @ z.T, math.inf)
        easiest = cos.argmin(1)
        # The negative that trails the positive by the least has the lowest reciprocal.
        lowest, nearest = cos.sub_(positive[:, None].to(cos.dtype)).reciprocal_().min(1)
    return (z * z.index_select(0, nearest.where(lowest < 0, easiest))).sum(1, dtype=torch.float32)


def nt_logistic_loss(z1: Tensor, z2: Tensor, mining: str = "all") -> Tensor:
    z, positive = _unit_views(z1, z2)
    if mining == "all":
        push = _sum(F.softplus(_leave_out((z / TEMPERATURE) @ z.T, -math.inf))) / (len(z) - 2)
    else:
        push = F.softplus(_semi_hard(z, positive) / TEMPERATURE)
    return (F.softplus(-positive / TEMPERATURE) + push).mean()


def margin_triplet_loss(z1: Tensor, z2: Tensor, mining: str = "all") -> Tensor:
    z, positive = _unit_views(z1, z2)
    if mining != "all":
        return (_semi_hard(z, positive) - positive + MARGIN).relu().mean()
    excess = torch.addmm((MARGIN - positive)[:, None].to(z.dtype), z, z.T)
    return _sum(_leave_out(excess, -math.inf).relu_()).mean() / (len(z) - 2)


def _towers(first: Tensor, second: Tensor, scale: Tensor | float) -> tuple[Tensor, Tensor]:
    """All logits, and those of the positives. Rows of `second` past those of `first` are further negatives."""
    first, second = scale * F.normalize(first), F.normalize(second)
    return first @ second.T, (first * second[: len(first)]).sum(1, dtype=torch.float32)


def info_nce_loss(query: Tensor, key: Tensor, negatives: Tensor | None = None) -> Tensor:
    logits, positive = _towers(query, key if negatives is None else torch.cat([key, negatives]), 1 / 0.07)
    return _cross_entropy(_sum(_exponentials(logits, views=1)), positive)


def logsumexp(anchors: Tensor, candidates: Tensor, temperature: float, reduction: str) -> Tensor:
    logits = (F.normalize(anchors) / temperature) @ F.normalize(candidates).T
    sums = _sum((logits.float() if logits.dtype == torch.float16 else logits).exp_()).log()
    return sums.mean() if reduction == "mean" else sums


def cross_entropy_loss(anchors: Tensor, candidates: Tensor, target: Tensor) -> Tensor:
    anchors, candidates, counted = F.normalize(anchors) / 0.07, F.normalize(candidates), target >= 0
    logits, target = anchors @ candidates.T, target.clamp_min(0)
    sums = _sum((logits.float() if logits.dtype == torch.float16 else logits).exp_()).log()
    losses = sums - (anchors * candidates.index_select(0, target)).sum(1, dtype=torch.float32)
    return (losses * counted).sum() / counted.sum()


def distillation_loss(anchors: Tensor, candidates: Tensor, teacher_0: Tensor, teacher_1: Tensor) -> Tensor:
    wanted = ((F.normalize(teacher_0) / 0.07) @ F.normalize(teacher_1).T).softmax(1)
    logits = (F.normalize(anchors) / 0.07) @ F.normalize(candidates).T
    return -_sum(logits.log_softmax(1) * wanted).mean()


def clip_loss(image: Tensor, text: Tensor, logit_scale: Tensor | float) -> Tensor:
    logits, positive = _towers(image, text, logit_scale)
    e = _exponentials(logits, views=1)
    return _cross_entropy(torch.stack([_sum(e, 1), _sum(e, 0)]), positive)


def siglip_loss(image: Tensor, text: Tensor, logit_scale: Tensor | float, logit_bias: Tensor | float) -> Tensor:
    logits, positive = _towers(image, text, logit_scale)
    return (_sum(F.softplus(logits.add_(logit_bias))) - positive - logit_bias).mean()


def supcon_loss(embeddings: Tensor, labels: Tensor) -> Tensor:
    """The positives' logits come from the sum of each class's rows."""
    t, z = 0.1, F.normalize(embeddings)
    classes, wide = torch.searchsorted(labels.sort().values, labels), z.float()
    others = torch.zeros_like(wide).index_add(0, classes, wide).index_select(0, classes) - wide
    count = torch.zeros_like(classes).index_add_(0, classes, torch.ones_like(classes))[classes] - 1
    losses = _sum(_exponentials((z / t) @ z.T, views=1)).log() - (wide * others).sum(1) / (t * count.clamp_min(1))
    return (losses * (count > 0)).sum() / (count > 0).sum().clamp_min(1)
