"""Row reductions over anchors × candidates in linear memory, on either fast back end.

`api` is the differentiable entry, `ops` its PyTorch operators, `job` turns an operator call into
sweeps, and `reductions` says which sweeps each reduction makes. `tiled` and `fused` run the sweeps.
"""

from wcl_fast.engine.api import reduce_pairs, semi_hard_cosines
from wcl_fast.engine.rows import by_view, log1p_exp, unit_rows

__all__ = ["by_view", "log1p_exp", "reduce_pairs", "semi_hard_cosines", "unit_rows"]
