"""What people call splits and subjects, and when two spellings are one name. Every list of usual names is here."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

from wcl_train.errors import UserError

# What people call a split, and what the trainer calls it.
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
# These only suggest a meaning, so the command stops and asks. They are looked for in a name's `_words`.
HELD_OUT = r"\b(test|testing|val|valid|validation|dev|eval|evaluation|hold ?out|held ?out)(set|data|images)?\b"
SPLIT_COLUMN = r"\b(split|set|subset|partition|k?fold|train|training)\b"
_KEY = r" ?(id|uid|no|nr|num|number|idx|index|key|identifier|name|code)?$"
_PERSON = r"\b(patient|subject|participant|person)s?"
PERSON_COLUMN = _PERSON + _KEY
CASE_COLUMN = r"\b(case|study|lesion|product)" + _KEY
ID_COLUMN = rf"\b(id|pid|uid)$|{_PERSON}\b(?! (age|sex|gender)$)"  # asked about only until subjects are named
NO_VALUE = {"", "na", "n/a", "<na>", "nan", "null", "none", "unknown", "?", "-"}  # what stands in a gap

SCIENTIFIC = re.compile(r"\d(?:[.,](?P<decimals>\d+)e\+?|e\+)(?P<exponent>\d{1,3})", re.IGNORECASE)


def suggests(pattern: str, name: str) -> bool:
    return bool(re.search(pattern, _words(name)))


def _words(name: str) -> str:
    """In lower case, between single spaces: PatientID and patient_id2 both give "patient id"."""
    return " ".join(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def is_rounded(value: str) -> bool:
    """Whether a spreadsheet has dropped digits, as in 1.23457E+11. In 1.7E+01 they are all there."""
    number = SCIENTIFIC.fullmatch(value)
    return number is not None and len(number["decimals"] or "") < int(number["exponent"])


def one_spelling(name: str) -> str:
    """The same for P 7 and p7, and for 017, 17, 17.0 and 1.7E+01."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    text = "".join(char for char in folded if char.isprintable() and not char.isspace())
    if SCIENTIFIC.fullmatch(text):
        text = f"{Decimal(text.replace(',', '.')):f}"
    number = re.fullmatch(r"0*(\d+)([.,]0+)?", text)
    return number[1] if number else text


def check_spellings(names: Iterable[str], what: str) -> None:
    """Refuse names such as cat and Cat, which may be one class or two."""
    first: dict[str, str] = {}
    for name in names:
        if (other := first.setdefault(one_spelling(name), name)) != name:
            raise UserError(
                f"{what} {other!r} and {name!r} look like two spellings of one name. "
                "If they are, use one of them throughout. If not, make them differ by more"
            )
