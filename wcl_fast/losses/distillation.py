"""Learning another encoder's softmax. `wcl_kernels.losses.distillation` has the maths."""

from collections.abc import Sequence
from typing import Any, Unpack

import torch
from torch import Tensor

from wcl_fast import reference
from wcl_fast._call import validation
from wcl_fast._call.arguments import checked_call, refuse
from wcl_fast._call.call import Call, Logits
from wcl_fast._call.keywords import Common
from wcl_fast._call.validation import input_names
from wcl_fast.losses import rectangle
from wcl_kernels.losses import distillation, ranking
from wcl_kernels.maths import TeacherOptions
from wcl_kernels.problem import RECTANGLE, Inputs, Scalar

NAMES = input_names(first="anchors", negatives="candidates", guide_first="teacher[0]", guide_negatives="teacher[1]")


def distillation_loss(
    anchors: Tensor,
    candidates: Tensor,
    teacher: Sequence[Tensor],
    *,
    temperature: Scalar = 0.07,
    teacher_temperature: Scalar | None = None,
    normalize: bool = True,
    gather_candidates: bool = True,
    **common: Unpack[Common],
) -> Tensor:
    """The cross-entropy of the student's softmax over the candidates against the teacher's.

    Args:
        anchors, candidates: [A, D] and [C, D], the student's embeddings.
        teacher: Another encoder's `(anchors, candidates)`, of any width. It gets no gradient.
        temperature: The student's t, a number or a tensor with one element, which may be learnt.
        teacher_temperature: The teacher's, which gets no gradient. It defaults to the student's value.
        normalize: False takes dot products in place of cosines, for both encoders.
        gather_candidates: Whether `gather_distributed` pools the ranks' candidates. Pass False for a table that
            every rank holds.
        **common: `reduction`, `backend` and the other keywords listed in `wcl_fast`.

    Returns:
        The loss, or with `reduction="none"` [A] losses.

    Example:
        >>> student, teacher = torch.eye(4), torch.ones(4, 9)
        >>> wcl_fast.distillation_loss(student, student, (teacher, teacher), temperature=0.5)  # log(e² + 3) − 2/4
        tensor(1.8408)
    """
    try:
        validation.second_encoder("teacher", teacher, ("anchors", "candidates"))
        inputs = Inputs(anchors, negatives=candidates, guide_first=teacher[0], guide_negatives=teacher[1])
        rectangle.check_embeddings(NAMES, inputs)
        pooled = validation.flag("gather_candidates", gather_candidates)
        validation.row_count("candidates", len(candidates), least=0 if pooled else 1)
    except (TypeError, ValueError) as error:
        refuse(error, anchors, common)
    teachers = temperature if teacher_temperature is None else teacher_temperature
    teachers = teachers.detach() if isinstance(teachers, Tensor) else teachers
    options = {"temperature": temperature, "teacher_temperature": teachers, "normalize": normalize}
    call = checked_call(
        "distillation_loss",
        NAMES,
        inputs,
        options | {"gather_candidates": gather_candidates},
        common,
        pool_negatives=gather_candidates,
        as_given={"anchors": anchors, "candidates": candidates, "teacher": teacher},
    )
    t, teachers = call.options["temperature"], call.number(call.options["teacher_temperature"])
    local = rectangle.on_this_rank(call)
    assert local.inputs.negatives is not None
    validation.row_count("candidates", len(local.inputs.negatives))
    if call.backend == "reference":
        return call.reduce(local.dense(reference.distillation, call.number(t), teachers, normalize))
    local = rectangle.with_targets(local, _teachers_favourites(local))
    logits = Logits(t, normalize=normalize)
    return rectangle.reduced(call, local, distillation.DISTILLATION, logits, TeacherOptions(1 / teachers))


@torch.no_grad()
def _teachers_favourites(local: Call) -> Tensor:
    """The loss is right for any choice, and keeps its digits near 0 for this one. So the search may round."""
    given: Any = local.inputs
    search = local.with_inputs(Inputs(given.guide_first, negatives=given.guide_negatives), local.kind.spread)
    search = search._replace(kind=search.kind._replace(precision="fast"))
    found = search.per_anchor(ranking.NEAREST, RECTANGLE, Logits(normalize=local.options["normalize"]))
    return found[0].nan_to_num(0).clamp(0, len(given.negatives) - 1).long()
