"""Tables and charts as the content of files."""

import csv
import io
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DOTS_PER_INCH = 120
_TRUETYPE = 42  # Publishers refuse the Type 3 fonts that Matplotlib embeds by default.
# A spreadsheet runs a cell that starts like this, unless it is a number or a lone dash.
_FORMULA = re.compile(r"\s*(?![+-][\d.]*$)[=+@-]")


def to_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """The longest row names the columns."""
    text = io.StringIO()
    longest = max(rows, key=len)
    writer = csv.DictWriter(text, list(longest), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _as_text(cell) for name, cell in row.items()} for row in rows)
    return text.getvalue()


def _as_text(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def to_image(figure: "Figure", file_format: str) -> bytes:
    import matplotlib

    content = io.BytesIO()
    with warnings.catch_warnings(), matplotlib.rc_context({"pdf.fonttype": _TRUETYPE}):
        warnings.filterwarnings("ignore", "Glyph")  # A text may hold a character the font lacks.
        figure.savefig(content, format=file_format, dpi=_DOTS_PER_INCH)
    return content.getvalue()
