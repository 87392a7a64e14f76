"""Entry point of `wcl` and `python -m wcl_train`."""

import io
import sys
from collections.abc import Sequence

import torch

from wcl_train.errors import Stopped, UserError, is_out_of_memory

MICRO_BATCH = "--micro-batch N keeps the batch size, and sends only N images through the encoder at a time"


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show is no reason to stop
    try:
        from wcl_train.cli import run  # only here, as it needs the `train` extra

        run(argv)
    except ModuleNotFoundError as error:
        advice = "Install the `train` extra: pip install 'wcl-fast[train]', or pip install '.[train]' in a checkout."
        print(f"wcl: a package for training is not installed ({error.name}).\n{advice}", file=sys.stderr)
        return 1
    except (UserError, OSError) as error:
        print(f"wcl: error: {error}", file=sys.stderr)
        return 1
    except torch.OutOfMemoryError as error:
        print(f"wcl: error: the GPU is out of memory. {MICRO_BATCH}.\n{error}", file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        advice = f"Lower --image-size, --batch-size or --workers. {MICRO_BATCH}"
        print(f"wcl: error: the machine is out of memory. {advice}.\n{error}", file=sys.stderr)
        return 1
    except Stopped as stop:
        print(f"wcl: {stop}", file=sys.stderr)
        return stop.status
    except KeyboardInterrupt:
        print("wcl: interrupted. The same command continues from the last checkpoint.", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
