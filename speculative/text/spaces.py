"""transformers' `clean_up_tokenization_spaces`, which turns "Wednesday ." into "Wednesday."."""

import re

_LOOSE = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")  # In its order.
_UNSETTLED_END = re.compile(r" [ 'nvr]*\Z")
# The ends of a text from which the next characters may still remove a space.
OPEN_ENDS = ("", " ", " n", " n'", " '", " ' ", " 'r", " 'v")


def clean_up(text: str) -> str:
    for loose in _LOOSE:
        text = text.replace(loose, loose.strip())
    return text


def clean_up_settled(text: str) -> str:
    """Without the end that later text could change."""
    return clean_up(_UNSETTLED_END.sub("", text))
