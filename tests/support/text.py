"""Pairs of embeddings as a text encoder gives them."""

import functools
import os
import re
from pydoc_data.topics import topics

from wcl_fast.selfcheck.cases import CASES


def text_pairs(rows):
    return [x.clone() for x in _text_pairs(rows)]


@functools.cache
def _text_pairs(rows):
    """Clustered random rows. If WCL_TEST_TEXT_MODEL names a model, its embeddings of neighbouring sentences instead."""
    name = os.environ.get("WCL_TEST_TEXT_MODEL")
    if not name:
        return [x.detach() for x in CASES["info-nce"].make(rows, 384, clustered=True).values()]
    from sentence_transformers import SentenceTransformer

    sentences = re.split(r"(?<=\.) (?=[A-Z])", " ".join(" ".join(topics.values()).split()))  # of Python's own manual
    both = SentenceTransformer(name, device="cpu").encode(sentences[: 2 * rows], convert_to_tensor=True)
    return both[0::2], both[1::2]
