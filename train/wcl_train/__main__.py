"""Entry point of `wcl` and `python -m wcl_train`."""

import sys
from collections.abc import Sequence
from importlib.util import find_spec

from wcl_train.errors import UserError

TRAIN_EXTRA = ("filelock", "matplotlib", "numpy", "PIL", "sklearn", "tensorboard", "torchvision", "tqdm")


def main(argv: Sequence[str] | None = None) -> int:
    missing = [name for name in TRAIN_EXTRA if find_spec(name) is None]
    if missing:
        print(
            f"wcl: the training commands need packages that are not installed ({', '.join(missing)}).\n"
            "Install the `train` extra: pip install 'wcl-fast[train]', or pip install '.[train]' in a checkout.",
            file=sys.stderr,
        )
        return 1

    import torch

    from wcl_train.cli import run

    try:
        run(argv)
    except (UserError, OSError) as error:
        print(f"wcl: error: {error}", file=sys.stderr)
        return 1
    except torch.OutOfMemoryError as error:
        advice = "--micro-batch N keeps the batch size, and sends only N images through the encoder at a time"
        print(f"wcl: error: the GPU is out of memory. {advice}.\n{error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("wcl: interrupted. The same command continues from the last checkpoint.", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
