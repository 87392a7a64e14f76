"""Reading text as editors and spreadsheets save it, and comparing and showing users' names."""

import math
import re
import unicodedata
from pathlib import Path

from charset_normalizer import from_bytes

from wcl_train.errors import UserError, warn

ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# What a spreadsheet runs as a formula. Any apostrophes before it count too, so that guarding can always be undone.
FORMULA = re.compile(r"'*\s*[=+\-@]")


def read_text(path: Path) -> str:
    """Decode UTF-8, UTF-16 or Windows-1252, with every line ending as a newline."""
    if not path.is_file():
        raise UserError(f"{path} is missing")
    # The library judges a sample by how much it looks like prose, and so takes a UTF-8 table that holds "€5" for
    # Windows-1252. With a sample of one byte and no threshold, the first encoding that decodes the whole file wins.
    match = from_bytes(path.read_bytes(), steps=1, chunk_size=1, threshold=math.inf, cp_isolation=ENCODINGS).best()
    if match is None or "\0" in (text := str(match)):
        raise UserError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8 text or CSV")
    if match.encoding == "cp1252":
        warn(f"{path} is not in UTF-8, so it was read as Windows-1252. If its names look wrong, save it as UTF-8")
    return re.sub(r"\r+\n?", "\n", text)


def composed(name: str) -> str:
    """One spelling for an accented letter. macOS often stores é as e and a separate accent."""
    return unicodedata.normalize("NFC", name)


def guarded(text: str) -> str:
    """With an apostrophe in front, if a spreadsheet would run the text as a formula."""
    return f"'{text}" if FORMULA.match(text) else text


def unguarded(cell: str) -> str:
    """The text that `guarded` was given."""
    return cell.removeprefix("'") if FORMULA.match(cell) else cell


def readable(name: str) -> str:
    r"""A name from the file system as valid text, with a byte that is not UTF-8 spelled out, as in caf\xe9."""
    return composed(name.encode(errors="surrogateescape").decode(errors="backslashreplace"))
