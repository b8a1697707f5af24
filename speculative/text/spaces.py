"""transformers' `clean_up_tokenization_spaces`, which turns "Wednesday ." into "Wednesday."."""

import re

_LOOSE = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")  # In its order.
_UNSETTLED_END = re.compile(r" [ 'nvr]*\Z")
# If a text ends in one of these, the characters that follow may still remove a space.
OPEN_ENDS = ("", " ", " n", " n'", " '", " ' ", " 'r", " 'v")


def clean_up(text: str) -> str:
    for loose in _LOOSE:
        text = text.replace(loose, loose.strip())
    return text


def clean_up_settled(text: str) -> str:
    """Cleans up the text, and drops the ending that later text could change."""
    return clean_up(_UNSETTLED_END.sub("", text))
