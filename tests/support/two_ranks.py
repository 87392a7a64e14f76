"""Running named scenarios on two Gloo ranks on loopback, in one pair of processes."""

import datetime
import gc
import json
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support import python

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


def failures_of(module, folder):
    """For each scenario of a module that calls `run_ranks`, the ranks' tracebacks, or an empty string."""
    python("-m", module, folder, GLOO_SOCKET_IFNAME=LOOPBACK, CUDA_VISIBLE_DEVICES="")
    first, second = (json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2))
    return {name: first[name] + second[name] for name in first}


def run_ranks(scenarios, folder):
    """Import slow packages before this, and the ranks will not each do it."""
    gc.freeze()  # or each rank's garbage collections would visit, and so copy, all that was imported
    torch.multiprocessing.start_processes(_run_rank, (scenarios, folder), nprocs=2, start_method="fork")


def _run_rank(rank, scenarios, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), 2, rank)
    failures = dict.fromkeys(scenarios, "")
    for name, scenario in scenarios.items():
        torch.manual_seed(0)
        try:
            scenario()
        except (AssertionError, pytest.fail.Exception):
            failures[name] = f"rank {rank}\n{traceback.format_exc()}"
        except Exception as error:  # the ranks may be out of step, so this ends both
            error.add_note(f"in the scenario {name!r}")
            raise
    dist.destroy_process_group()
    Path(folder, f"rank{rank}.json").write_text(json.dumps(failures))
