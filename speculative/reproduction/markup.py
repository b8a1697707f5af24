"""A table as Markdown, HTML or LaTeX, in which a model's name stays plain text."""

import html
import re
from collections.abc import Callable, Sequence

from speculative.reproduction.layout import DRAFT, PAPER, Block, Cell, Table

_NUMBER = re.compile(r"\d+(\.\d+)?(×?)")
_DIGIT_SPACE, _POINT_SPACE = "\u2007", "\u2008"  # As wide as a digit, and as a point.

_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$]")
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # They would be read as part of \\.
    | {
        "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
        "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}",
        "–": "--", "α": r"$\alpha$", "γ": r"$\gamma$", "τ": r"$\tau$", "ĉ": r"$\hat{c}$",
        "×": r"$\times$", "±": r"$\pm$", _DIGIT_SPACE: r"\phantom{0}", _POINT_SPACE: r"\phantom{.}",
    }
)  # fmt: skip
_SYMBOL = re.compile(r"(?<![\w'\\{-])[Tclv](?![\w-])")
_LATEX_TABLE = r"""% Needs \usepackage{{booktabs}}.
\begin{{{environment}}}
\caption{{{caption}}}
\label{{tab:{label}}}
\vspace{{0.5em}}
\centering
\setlength{{\tabcolsep}}{{{padding}em}}
\begin{{tabular}}{{@{{}}{columns}@{{}}}}
\toprule
{body}
\bottomrule
\end{{tabular}}
\end{{{environment}}}
"""

# Widths are in ems of the body's font. A4 with margins of 2.5 cm, at 11 points, has these.
_COLUMN_EMS, _PAGE_EMS = 20, 41
_GAP_EMS, _TIGHT_GAP_EMS = 1.2, 0.8  # Between columns.
# Of Computer Modern, which is wider than Times. Other characters take up to 0.8.
_CHARACTER_EMS = {
    character: ems
    for characters, ems in {
        "ijl.,'" + _POINT_SPACE: 0.3, "ft-() I": 0.38, "rscez": 0.44,
        "agox0123456789/_" + _DIGIT_SPACE: 0.5, "bdhknpquvyS": 0.56, "mMW%@": 1.0,
    }.items()
    for character in characters
}  # fmt: skip
_LONG_WORD = 24  # Characters.
_UNBROKEN = re.compile(
    r".{0,11}?[-_/,.+]|.{1,12}"
)  # The pieces between which a long name may wrap.


def to_markdown(table: Table) -> str:
    def escape(text: str) -> str:
        return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", text)

    def cell(cell: Cell) -> str:
        return escape(cell.text) + f" ± {cell.margin}" * bool(cell.margin)

    rows = [[column.header for column in table.columns], ["---"] * len(table.columns)]
    for title, block in table.blocks:
        rows += [[f"**{title}**", *[""] * (len(table.columns) - 1)]] * bool(title)
        rows += [[*map(cell, row)] for row in block]
    caption = f"{table.caption} {escape(table.notes)}".strip()
    return f"{caption}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def to_html(table: Table) -> str:
    """A number and its margin have a cell each, so that both line up."""

    def cells(row: Sequence[Cell]) -> str:
        return "".join(
            f'<td class="number">{html.escape(text)}</td>'
            f'<td class="margin">{html.escape(margin and f"± {margin}")}</td>'
            if column.is_number
            else f"<td>{html.escape(text)}</td>"
            for column, (text, margin) in zip(table.columns, row, strict=True)
        )

    header = "".join(
        f'<th colspan="2" class="{"centre" if has_margin else "number"}">{header}</th>'
        if is_number
        else f"<th>{header}</th>"
        for (header, is_number), has_margin in zip(table.columns, _has_margins(table), strict=True)
    )
    lines = [f"<table><thead><tr>{header}</tr></thead>"]
    span = sum(1 + column.is_number for column in table.columns)
    for title, rows in _aligned(table):
        lines.append('<tbody class="paper">' if title == PAPER else "<tbody>")
        lines += [f'<tr><th colspan="{span}" scope="rowgroup">{title}</th></tr>'] * bool(title)
        lines += [*(f"<tr>{cells(row)}</tr>" for row in rows), "</tbody>"]
    return "\n".join([*lines, "</table>"])


def to_latex(table: Table, label: str) -> str:
    """Nothing is scaled: a table wider than a column spans the page, and long names wrap."""
    blocks = _aligned(table)
    by_column = list(zip(*(row for block in blocks for row in block.rows), strict=True))
    has_margin = _has_margins(table)
    widths = [
        max(_ems(column.header), *(_ems(text + (m and f" ± {m}")) for text, m in cells))
        for column, cells in zip(table.columns, by_column, strict=True)
    ]
    gaps = len(widths) - 1
    fits_column = sum(widths) + _TIGHT_GAP_EMS * gaps <= _COLUMN_EMS
    spare = (_COLUMN_EMS if fits_column else _PAGE_EMS) - sum(widths)
    gap = _GAP_EMS if spare >= _GAP_EMS * gaps else _TIGHT_GAP_EMS
    drafts = [
        ems for ems, (header, _) in zip(widths, table.columns, strict=True) if header == DRAFT
    ]
    name_ems = sum(drafts) + spare - gap * gaps

    def line(cells: Sequence[Cell]) -> str:
        parts = []
        for (text, margin), column, is_split in zip(cells, table.columns, has_margin, strict=True):
            part = _escape(text)
            if column.header == DRAFT and _ems(text) > name_ems:
                part = rf"\parbox[t]{{{name_ems:.1f}em}}{{\raggedright {_wrapping(text)}\strut}}"
            parts += [part, *[margin and rf"${{}}\pm {margin}$"] * is_split]
        return " & ".join(parts) + r" \\"

    headers = []
    kinds = []
    for (header, is_number), is_split in zip(table.columns, has_margin, strict=True):
        header = _with_symbols(header)
        headers.append(rf"\multicolumn{{2}}{{c}}{{{header}}}" if is_split else header)
        kinds.append("r@{}l" if is_split else "r" if is_number else "l")
    if has_margin[-1]:
        headers[-1] = headers[-1].replace("{c}", "{c@{}}", 1)
    lines = [" & ".join(headers) + r" \\"]
    span = len(has_margin) + sum(has_margin)
    for title, rows in blocks:
        heading = [rf"\multicolumn{{{span}}}{{@{{}}l}}{{\emph{{{title}}}}} \\"] * bool(title)
        lines += [r"\midrule", *heading, *map(line, rows)]
    notes = (
        _wrapping(word) if len(word) > _LONG_WORD else _escape(word) for word in table.notes.split()
    )
    return _LATEX_TABLE.format(
        environment="table" if fits_column else "table*",
        padding=gap / 2,
        caption=f"{_with_symbols(table.caption)} {' '.join(notes)}".strip(),
        label=label,
        columns="".join(kinds),
        body="\n".join(lines),
    )


def _aligned(table: Table) -> list[Block]:
    """Pads each column's numbers to the same decimals, so that flush right their points line up."""

    def padder(index: int) -> Callable[[Cell], Cell]:
        texts = (row[index].text for block in table.blocks for row in block.rows)
        numbers = map(_NUMBER.fullmatch, texts) if table.columns[index].is_number else ()
        longest = max((len(number[1] or "") for number in numbers if number), default=0)

        def pad(cell: Cell) -> Cell:
            if not (number := _NUMBER.fullmatch(cell.text)):
                return cell
            spaces = (_POINT_SPACE + _DIGIT_SPACE * longest)[len(number[1] or "") : longest]
            return cell._replace(text=cell.text + spaces)

        return pad

    pads = [padder(index) for index in range(len(table.columns))]
    return [
        Block(title, [[pad(cell) for pad, cell in zip(pads, row, strict=True)] for row in rows])
        for title, rows in table.blocks
    ]


def _ems(text: str) -> float:
    return sum(_CHARACTER_EMS.get(character, 0.8) for character in text)


def _has_margins(table: Table) -> list[bool]:
    rows = (row for block in table.blocks for row in block.rows)
    return [any(cell.margin for cell in cells) for cells in zip(*rows, strict=True)]


def _with_symbols(text: str) -> str:
    return _SYMBOL.sub(r"$\g<0>$", _escape(text))


def _wrapping(name: str) -> str:
    return r"\allowbreak{}".join(map(_escape, _UNBROKEN.findall(name)))


def _escape(text: str) -> str:
    parts = re.split("(?<=-)(?=-)", text)  # Consecutive hyphens would join into a dash.
    return "{}".join(part.translate(_LATEX) for part in parts)
