"""Writes that are complete or absent, and loads that run no code."""

import json
import os
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch

from wcl_train.errors import UserError, is_out_of_memory

PARTIAL = ".partial"


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path`, flush to the disk, then rename."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode(errors="backslashreplace"))  # JSON reads back a path that is not UTF-8


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def write_tensors(path: Path, value: Any) -> None:
    with atomic(path) as file:
        try:
            torch.save(value, file)
        except RuntimeError as error:  # how PyTorch reports a write that fails inside a large tensor
            raise UserError(f"{path} could not be written, and is unchanged. Is the disk full? ({error})") from error


def read_tensors(path: Path) -> Any:
    if not path.is_file():
        raise UserError(f"{path} is missing")
    try:
        _verify(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} is damaged ({error}); it was not loaded") from error
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError, ValueError, OSError) as error:
        if is_out_of_memory(error):
            raise
        raise UserError(f"{path} is damaged, or holds more than tensors and plain values; it was not loaded") from error


def _verify(path: Path) -> None:
    """PyTorch writes a checksum for each tensor, and never reads it. Its old format has none."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")
