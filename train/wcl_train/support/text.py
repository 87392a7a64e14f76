"""Reading text as editors and spreadsheets save it."""

import codecs
import re
from pathlib import Path

from wcl_train.errors import UserError


def read_text(path: Path) -> str:
    """Decode UTF-8, UTF-16 or Windows-1252, with every line ending as a newline."""
    if not path.is_file():
        raise UserError(f"{path} is missing")
    raw = path.read_bytes()
    try:
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    if "\0" in text:
        raise UserError(f"{path} is not a text file; save it as UTF-8 text or CSV")
    if re.match(r"\s*<(!doctype|html|head|body|\?xml|!--)", text, re.IGNORECASE):
        raise UserError(f"{path} is an HTML page, probably left by a failed download; download the file again")
    return re.sub(r"\r+\n?", "\n", text).rstrip("\x1a")
