"""sentence-transformers' losses that are made of several calls, as cases, and GIST's dense formula.

The case table's rows are one call each, so these have none there.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from wcl_fast._call.keywords import Common
from wcl_fast.integrations._sentence_maths.gist import Gist, gist_loss
from wcl_fast.integrations._sentence_maths.ranking import Hardness, Joint, Ranking, ranking_loss
from wcl_fast.selfcheck.cases import CASES, RETRIEVAL, Case


class _GistCase(Case):
    def __call__(self, inputs: Mapping[str, Any], temperature: float | Tensor | None = None, **options: Any) -> Tensor:
        gist = Gist(
            temperature=self.keywords(temperature)["temperature"],
            margin=0.0,
            relative_margin=False,
            contrast_anchors=True,
            contrast_positives=True,
            common=cast(Common, options),
        )
        return gist_loss([inputs[name] for name in self.inputs], [inputs[name] for name in self.per_batch], gist)

    def pairs(self, batch: int) -> int:
        return 3 * batch**2

    @property
    def baseline(self) -> Callable[..., Tensor]:
        return dense_gist


GIST = _GistCase(
    name="gist",
    function="gist_loss",
    module=None,
    inputs=RETRIEVAL,
    options={"temperature": 0.01},
    anchors_per_row=1,
    jumps=True,
    per_batch=("guide_0", "guide_1"),
)


class _RankingCase(Case):
    def __call__(self, inputs: Mapping[str, Any], temperature: float | Tensor | None = None, **options: Any) -> Tensor:
        chosen = self.keywords(temperature)
        ranking = Ranking(
            scale=1 / chosen["temperature"],
            normalize=True,
            both_directions=chosen.get("both_directions", False),
            hardness=chosen.get("hardness", Hardness(0.0, 0.0)),
            common=cast(Common, options),
            joint=chosen.get("joint", Joint()),
        )
        return ranking_loss([inputs[name] for name in self.inputs], ranking)


_RANKING = _RankingCase("ranking", "ranking_loss", None, RETRIEVAL, anchors_per_row=1)
HARD_NEGATIVES = replace(_RANKING, name="hard-negatives", inputs=(*RETRIEVAL, "hard"), options={"temperature": 0.05})
GTE = replace(_RANKING, name="gte", options={"temperature": 0.05, "joint": Joint(True, True, True)})
HARDNESS = replace(_RANKING, name="hardness", options={"temperature": 0.05, "hardness": Hardness(5.0, 0.0)})
BOTH_DIRECTIONS = replace(
    HARD_NEGATIVES, name="both-directions", options={"temperature": 0.05, "both_directions": True}
)
WITH_COMPOSED = CASES | {case.name: case for case in (GIST, GTE, HARDNESS, BOTH_DIRECTIONS)}


def dense_gist(query: Tensor, key: Tensor, guide_0: Tensor, guide_1: Tensor, temperature: float) -> Tensor:
    """With matrix products. The original broadcasts to B×B×D, which would be a weak baseline."""

    def cosines(anchors: Tensor, positives: Tensor) -> Tensor:
        anchors, positives = F.normalize(anchors), F.normalize(positives)
        return torch.cat([anchors @ positives.T, anchors @ anchors.T, positives @ positives.T], 1)

    guided, batch = cosines(guide_0, guide_1), len(query)
    rows = torch.arange(batch, device=query.device)
    dropped = guided > guided.diagonal()[:, None]
    for block in (1, 2):  # no row is its own negative
        dropped.diagonal(block * batch).fill_(True)
    return F.cross_entropy(cosines(query, key).masked_fill(dropped, -math.inf) / temperature, rows)
