"""Everything that can be raced on a case: our back ends, the dense formulas and other packages."""

import functools
import importlib.util
import math
import os
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.timing import papers
from wcl_fast.selfcheck.cases import Case

Loss = Callable[[Mapping[str, Tensor]], Tensor]

OURS = ("triton", "torch", "reference")
# Name: the module to import, the cases that it computes, and whether it needs a GPU.
PEERS = {
    "lightly": ("lightly", ("nt-xent",), False),
    "open_clip": ("open_clip", ("clip", "siglip"), False),
    "siglip-kernel": ("siglip_kernel", ("siglip",), True),
    "memeff": ("memeff", ("clip",), True),
    "inf-cl": ("inf_cl", ("info-nce", "clip"), True),
}
NAMES = (*OURS, "dense", "compiled", "masked_select", *PEERS)
CAPTURED = ("triton", "dense", "compiled")  # also timed inside a CUDA graph


def available(case: Case, device: str) -> list[str]:
    """The implementations of a case that can be timed here. The interpreter's times would mean nothing."""
    names = list(OURS[device != "cuda" :])
    if case.baseline is None:  # the reference is then the only baseline
        return names
    names += ["dense", "compiled"]
    if hasattr(papers, case.function):
        names.append("masked_select")
    for name, (module, cases, needs_gpu) in PEERS.items():
        if case.name in cases and (device == "cuda" or not needs_gpu) and importlib.util.find_spec(module):
            names.append(name)
    return names


def build(name: str, case: Case) -> Loss:
    if name in OURS:
        return functools.partial(case, backend=name)
    if name in PEERS:
        return _peer(name, case)
    dense = getattr(papers, case.function) if name == "masked_select" else case.baseline
    if dense is None:
        raise ValueError(f"{case.name} has no dense formula in wcl_fast/selfcheck/baselines.py")
    formula = functools.partial(dense, **case.options)  # an input replaces an option
    if name == "compiled":
        torch.compiler.reset()  # or many shapes would pass the recompile limit, and quietly run eagerly
        compiled = torch.compile(formula, dynamic=False, fullgraph=True)
        return lambda inputs: compiled(**inputs)
    return lambda inputs: formula(**inputs)


def _peer(name: str, case: Case) -> Loss:
    """A package that expects unit vectors has them normalised inside the timed call, as ours are.

    memeff and inf-cl get a fixed scale, which is less work than the learnt one of the others.
    """
    os.environ.setdefault("LIGHTLY_DID_VERSION_CHECK", "True")  # importing lightly otherwise contacts its maker
    package = importlib.import_module("lightly.loss" if name == "lightly" else PEERS[name][0])
    scale = case.options.get("logit_scale", 1 / 0.07)

    def unit(inputs: Mapping[str, Tensor]) -> list[Tensor]:
        return [F.normalize(inputs[tower]) for tower in case.inputs]

    if name in ("lightly", "memeff"):
        module = (
            package.NTXentLoss(temperature=0.5)
            if name == "lightly"
            else package.MemoryEfficientCLIPLoss(temperature=1 / scale, stable=False)  # stable rescales gradients
        )
        return lambda inputs: module(*(inputs[tower] for tower in case.inputs))
    if name == "open_clip":
        module = (package.loss.ClipLoss if case.name == "clip" else package.loss.SigLipLoss)(cache_labels=True)
        return lambda inputs: module(*unit(inputs), inputs["logit_scale"], inputs.get("logit_bias"))
    if name == "siglip-kernel":
        return lambda inputs: package.fused_siglip_loss(
            *unit(inputs), inputs["logit_scale"].log(), inputs["logit_bias"]
        )

    def inf_cl(inputs: Mapping[str, Tensor]) -> Tensor:
        q, k = unit(inputs)
        directions = [(q, k), (k, q)][: case.anchors_per_row]
        head = math.gcd(q.shape[1], 256)  # its kernels walk the width in whole heads
        losses = [package.cal_flash_loss(a, b, scale=scale, head_dim=head).mean() for a, b in directions]
        return sum(losses[1:], losses[0]) / len(losses)

    return inf_cl
