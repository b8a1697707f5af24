"""A table as Markdown, HTML or LaTeX, in which a model's name stays plain text."""

import html
import re
import string
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from speculative.errors import one_line

DRAFT = "Draft"  # The header over the user's names, which may have any length.
MINUS = "\u2212"

_CHECKPOINT_STEP = re.compile(r"checkpoint[-_]\d+")
_NUMBER = re.compile(rf"[+{MINUS}]?\d+(\.\d+)?×?")
_DIGIT_SPACE, _POINT_SPACE = "\u2007", "\u2008"  # As wide as a digit, and as a point.

_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$]")
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # They would be read as part of \\.
    | {
        "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
        "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}",
        "–": "--", "α": r"$\alpha$", "γ": r"$\gamma$", "τ": r"$\tau$", "ĉ": r"$\hat{c}$",
        "×": r"$\times$", "±": r"$\pm$", MINUS: "$-$",
        _DIGIT_SPACE: r"\phantom{0}", _POINT_SPACE: r"\phantom{.}",
    }
)  # fmt: skip
_SYMBOL = re.compile(r"(?<![\w'\\{-])[Tclv](?![\w-])")
# TeX measures the table in the document's own font. To fit a column, or else the page, the gaps
# between columns shrink, then the names wrap, and then the gaps shrink again. Nothing is scaled.
_LATEX_TABLE = string.Template(r"""% Needs \usepackage{booktabs}.
\begingroup
\def\resultsCaption{\caption{$caption}\label{tab:$label}}
\def\resultsRows{\setlength{\tabcolsep}{\resultsPadding}%
\begin{tabular}{@{}$columns@{}}
\toprule
$body
\bottomrule
\end{tabular}}
% The rest fits the table to a column or to the page.
\def\resultsName#1{#1}
\def\resultsIfWider#1#2{\sbox0{\normalfont\resultsRows}\ifdim\wd0>#1\relax#2\fi}
\def\resultsFloat#1{\begin{#1}\resultsCaption\vspace{0.5em}\centering\resultsRows\end{#1}}
\def\resultsRoom{\columnwidth}
\def\resultsPadding{0.4em}
\resultsIfWider\columnwidth{\def\resultsRoom{\textwidth}}
\def\resultsPadding{0.6em}
\resultsIfWider\resultsRoom{\def\resultsPadding{0.4em}}
\def\resultsWrap{%
  \def\resultsName##1{}\sbox0{\normalfont\resultsRows}%
  \edef\resultsNameWidth{\the\dimexpr\textwidth-\wd0\relax}%
  \ifdim\resultsNameWidth<4em\def\resultsNameWidth{4em}\fi
  \def\resultsName##1{\parbox[t]{\resultsNameWidth}{\raggedright##1\strut}}}
\resultsIfWider\resultsRoom\resultsWrap
\resultsIfWider\resultsRoom{\def\resultsPadding{0.25em}\resultsWrap}
\ifdim\resultsRoom>\columnwidth\resultsFloat{table*}\else\resultsFloat{table}\fi
\endgroup
""")
_SHORT_NAME = 12  # Characters. Up to this, a name breaks only at its hyphens.
_LONG_WORD = 24  # Characters. A longer word of a caption may wrap.
# The pieces between which a long name may wrap.
_UNBREAKABLE_PIECE = re.compile(r".{0,7}?[-_/,.+ ]|.{1,8}")


class Cell(NamedTuple):
    text: str
    margin: str = ""  # The half-width of a number's interval, shown after ±.


class Column(NamedTuple):
    header: str
    is_number: bool


class Block(NamedTuple):
    title: str  # Empty if the table has no other block.
    rows: list[list[Cell]]
    is_cited: bool = False  # Whether its figures are someone else's.


class Table(NamedTuple):
    caption: str  # Our own words, in which a lone letter is a symbol.
    notes: str  # The rest of the caption, which may hold a user's names.
    columns: list[Column]
    blocks: list[Block]


def short_names(names: Collection[str]) -> dict[str, str]:
    """Shortens each path to its shortest unique suffix. A cascade has a path for each level."""

    def end(path: str, depth: int) -> str:
        parts = path.rstrip("/").split("/")
        return "/".join(parts[-depth - bool(_CHECKPOINT_STEP.match(parts[-1])) :])

    paths = {path for name in names for path in name.split(",")}

    def short(path: str) -> str:
        depths = range(1, path.count("/") + 1)
        unique = (d for d in depths if all(end(path, d) != end(p, d) for p in paths - {path}))
        return end(path, depth) if (depth := next(unique, 0)) else path

    return {name: one_line(",".join(map(short, name.split(",")))) for name in names}


def to_markdown(table: Table) -> str:
    def escape(text: str) -> str:
        return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", text)

    def cell(cell: Cell) -> str:
        return escape(cell.text) + f" ± {cell.margin}" * bool(cell.margin)

    rows = [[column.header for column in table.columns], ["---"] * len(table.columns)]
    for title, block, _ in table.blocks:
        rows += [[f"**{escape(title)}**", *[""] * (len(table.columns) - 1)]] * bool(title)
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
    for title, rows, is_cited in _aligned(table):
        lines.append('<tbody class="paper">' if is_cited else "<tbody>")
        if title := html.escape(title):
            lines.append(f'<tr><th colspan="{span}" scope="rowgroup">{title}</th></tr>')
        lines += [*(f"<tr>{cells(row)}</tr>" for row in rows), "</tbody>"]
    return "\n".join([*lines, "</table>"])


def to_latex(table: Table, label: str) -> str:
    has_margin = _has_margins(table)

    def line(cells: Sequence[Cell]) -> str:
        parts = []
        for (text, margin), column, is_split in zip(cells, table.columns, has_margin, strict=True):
            part = _name(text) if column.header == DRAFT else _escape(text)
            parts += [part, *[margin and rf"${{}}\pm {margin}$"] * is_split]
        return " & ".join(parts) + r" \\"

    headers = []
    kinds = []
    for (header, is_number), is_split in zip(table.columns, has_margin, strict=True):
        header = _name(header) if header == DRAFT else _with_symbols(header)
        headers.append(rf"\multicolumn{{2}}{{c}}{{{header}}}" if is_split else header)
        kinds.append("r@{}l" if is_split else "r" if is_number else "l")
    if has_margin[-1]:
        headers[-1] = headers[-1].replace("{c}", "{c@{}}", 1)
    lines = [" & ".join(headers) + r" \\"]
    span = len(has_margin) + sum(has_margin)
    for title, rows, _ in _aligned(table):
        heading = rf"\multicolumn{{{span}}}{{@{{}}l}}{{\emph{{{_escape(title)}}}}} \\"
        lines += [r"\midrule", *[heading] * bool(title), *map(line, rows)]
    notes = (
        _with_break_points(word) if len(word) > _LONG_WORD else _escape(word)
        for word in table.notes.split()
    )
    return _LATEX_TABLE.substitute(
        caption=f"{_with_symbols(table.caption)} {' '.join(notes)}".strip(),
        label=re.sub(r"[^A-Za-z0-9_.-]", "-", label),
        columns="".join(kinds),
        body="\n".join(lines),
    )


def _aligned(table: Table) -> list[Block]:
    """Pads each column's numbers to the same decimals, so that their decimal points line up."""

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

    def padded(row: Sequence[Cell]) -> list[Cell]:
        return [pad(cell) for pad, cell in zip(pads, row, strict=True)]

    return [block._replace(rows=[*map(padded, block.rows)]) for block in table.blocks]


def _has_margins(table: Table) -> list[bool]:
    rows = (row for block in table.blocks for row in block.rows)
    return [any(cell.margin for cell in cells) for cells in zip(*rows, strict=True)]


def _with_symbols(text: str) -> str:
    return _SYMBOL.sub(r"$\g<0>$", _escape(text))


def _name(text: str) -> str:
    escaped = _with_break_points(text) if len(text) > _SHORT_NAME else _escape(text)
    return rf"\resultsName{{{escaped}}}"


def _with_break_points(name: str) -> str:
    return r"\allowbreak{}".join(map(_escape, _UNBREAKABLE_PIECE.findall(name)))


def _escape(text: str) -> str:
    parts = re.split("(?<=-)(?=-)", text)  # Consecutive hyphens would join into a dash.
    return "{}".join(part.translate(_LATEX) for part in parts)
