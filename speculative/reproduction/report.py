"""Writes the files of each table and figure, and report.html, which shows them all."""

import base64
import csv
import json
from typing import Any

import jinja2

from speculative import traces
from speculative.errors import printable
from speculative.io.storage import Folder
from speculative.profiling import export, markup
from speculative.reproduction import figures, layout, tables
from speculative.reproduction.experiments import Experiments, StoredTrace
from speculative.reproduction.setting import ITEMS
from speculative.runs.resuming import damaged
from speculative.runs.run_folder import RunFolder, read_json

_ABOUT = "about.json"

_PAGE = """\
<!doctype html><html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width"><title>Speculative decoding</title><style>
body { font: 15px/1.5 system-ui, sans-serif; margin: 2em auto; max-width: 56em; padding: 0 1em }
section { overflow-x: auto } img { max-width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
thead, tbody { border-bottom: 1px solid #57606a }
th, td { padding: 1px 10px; text-align: left } tbody th { font: italic 1em/2 system-ui }
.centre { text-align: center } .number { text-align: right; white-space: pre }
td.number { padding-right: 0 }
.margin { color: #57606a; padding-left: 4px; white-space: pre } .margin:empty { padding-left: 0 }
.paper { background: #f6f8fa; color: #57606a }
</style></head><body><h1>Speculative decoding, reproduced</h1>
<p>Leviathan, Kalman and Matias, <i>Fast Inference from Transformers via Speculative Decoding</i>
(arXiv 2211.17192). Shaded rows are the paper's.</p>
{% if about %}<p><small>{{ about.items() | map("join", ": ") | join(" · ") }}</small></p>{% endif %}
{% for s in sections %}<section><h2>{{ s.title }}</h2><p>{{ s.caption }}</p>
{% if s.table %}{{ s.table | safe }}
{% else %}<img alt="{{ s.caption }}" src="data:image/png;base64,{{ s.image }}">{% endif %}
{% if s.trace %}<details><summary>As text</summary><p>{{ s.trace.prompt }}</p>
{{ trace_to_html(s.trace.lines) | safe }}</details>{% endif %}</section>
{% endfor %}</body></html>
"""


def record_set_up(folder: Folder, about: dict[str, Any]) -> None:
    """Keeps what earlier commands recorded, since the page also shows what they measured."""
    merged = read_json(folder, _ABOUT, dict) or {}
    for name, value in about.items():
        values = [*str(merged.get(name, value)).split(" and "), str(value)]
        merged[name] = " and ".join(dict.fromkeys(values))
    folder.write(_ABOUT, json.dumps(merged))


def make(name: str, experiments: "Experiments | None", folder: RunFolder) -> None:
    if not name.startswith("figure"):
        content = printable(export.to_csv(getattr(tables, name)(experiments)))
        table = layout.arrange(name, content)
        folder.write(f"{name}.csv", content)
        folder.write(f"{name}.md", markup.to_markdown(table))
        folder.write(f"{name}.tex", markup.to_latex(table, label=name))
        return
    figure = getattr(figures, name)(experiments)
    for file_format in ("png", "pdf"):
        folder.write(f"{name}.{file_format}", export.to_image(figure, file_format))
    if experiments and name == "figure1":
        folder.write("figure1.json", json.dumps(experiments.trace()))


def page(folder: Folder) -> str:
    """Every item that the folder holds, also from earlier commands: tables, then figures."""
    order = sorted(ITEMS, key=lambda name: (name.startswith("figure"), name == "beyond", name))
    sections = [section for name in order if (section := _section(folder, name))]
    template = jinja2.Template(_PAGE, autoescape=True, keep_trailing_newline=True)
    about = read_json(folder, _ABOUT, dict)
    return printable(template.render(about=about, sections=sections, trace_to_html=traces.to_html))


def _section(folder: Folder, name: str) -> dict[str, Any] | None:
    title, caption, _ = ITEMS[name]
    is_figure = name.startswith("figure")
    if (content := folder.read(f"{name}.png" if is_figure else f"{name}.csv")) is None:
        return None
    if is_figure:
        image = base64.b64encode(content).decode()
        trace = read_json(folder, f"{name}.json", StoredTrace)
        return {"title": title, "caption": caption, "image": image, "trace": trace}
    try:
        table = layout.arrange(name, content.decode())
    except (ValueError, KeyError, csv.Error) as error:
        raise damaged(f"{folder}/{name}.csv") from error
    return {"title": title, "caption": f"{caption} {table.notes}", "table": markup.to_html(table)}
