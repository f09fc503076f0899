"""One self-contained HTML page. It runs no script and fetches nothing, by policy too."""

from collections.abc import Iterable, Iterator
from html import escape
from itertools import chain

from sim.report.drawing import COLUMN_INCHES, Chart, as_svg
from sim.report.outline import Code, Facts, Outline, Section, printable

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1b1f23;
       max-width: 1180px; margin: 2rem auto; padding: 0 1.5rem; }
header p { color: #57606a; margin: 0.3rem 0; }
h1 { font-size: 1.45rem; line-height: 1.35; margin: 0.2rem 0 0.6rem; }
small { color: #57606a; }
h3 { font-size: 1.1rem; font-weight: 400; margin: 0 0 0.6rem; }
h2, figcaption { font-size: 1rem; font-weight: 600; margin: 1.6rem 0 0.4rem; }
ul { background: #fff6e0; border-left: 4px solid #e69f00; padding: 0.6rem 1rem 0.6rem 2rem; }
.charts { display: grid; gap: 0 2rem;
          grid-template-columns: repeat(auto-fit, minmax(min(460px, 100%), 1fr)); }
figure { margin: 0; max-width: 760px; break-inside: avoid; }
figure.wide { grid-column: 1 / -1; max-width: none; }
figure p, details p { margin: 0 0 0.3rem; }
summary { cursor: pointer; }
svg { width: 100%; height: auto; }
section { overflow-x: auto; margin-top: 1rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 0.2rem 1.1rem 0.2rem 0; text-align: left; vertical-align: top; }
th { color: #57606a; font-weight: 600; }
tbody th, .number { white-space: nowrap; }
thead th { border-bottom: 1px solid #d0d7de; vertical-align: bottom; white-space: normal; }
.number { text-align: right; }
pre { background: #f6f8fa; padding: 0.7rem 1rem; margin: 0;
      white-space: pre-wrap; overflow-wrap: anywhere; }
</style>
"""


def render_page(name: str, outline: Outline, charts: Iterable[Chart], command: str) -> str:
    parts = [_HEAD, _tag("title", f"ssdcache {name}"), "<header>", _tag("p", f"ssdcache {name}")]
    headline, _, rest = outline.verdict.removeprefix(outline.scope).lstrip().partition(". ")
    parts += [
        _tag("h3", outline.scope),
        _tag("h1", f"{headline}." if rest else headline),
        _tag("h3", rest),
        "</header>",
    ]
    if outline.warnings:
        parts += ["<ul>", *(_tag("li", warning) for warning in outline.warnings), "</ul>"]
    parts.append(_tag("small", outline.basis))
    parts.append('<div class="charts">')
    folded: dict[str, list[str]] = {}
    for number, chart in enumerate(charts):
        drawn = [_tag("p", chart.note) if chart.note else "", as_svg(chart, number)]
        if heading := chart.folded_under:
            own = folded.setdefault(heading, [_tag("h2", heading)])
            own += ["<details>", _tag("summary", chart.title), *drawn, "</details>"]
        else:
            opening = '<figure class="wide">' if chart.inches[0] > COLUMN_INCHES else "<figure>"
            parts += [opening, _tag("figcaption", chart.title), *drawn, "</figure>"]
    parts.append("</div>")
    parts += map(_section, outline.sections)
    parts += chain(*folded.values())
    return "\n".join([*parts, _section(Code("To repeat this", [command])), "</html>\n"])


def _section(section: Section) -> str:
    title = _tag("h2", section.title) if section.title else ""
    return "\n".join(["<section>", title, *_body(section), "</section>"])


def _tag(name: str, text: str, number: bool = False) -> str:
    attributes = ' class="number"' if number else ""
    return f"<{name}{attributes}>{escape(printable(text))}</{name}>"


def _body(section: Section) -> Iterator[str]:
    if isinstance(section, Code):
        yield "<pre>" + "\n".join(escape(printable(line)) for line in section.lines) + "</pre>"
        return
    yield "<table>"
    if isinstance(section, Facts):
        yield from (
            f"<tr>{_tag('th', label)}{_tag('td', value)}</tr>" for label, value in section.rows
        )
    else:
        for at, row in enumerate([section.headers, *section.rows]):
            cells = (
                _tag("td" if at else "th", cell, column >= section.text_columns)
                for column, cell in enumerate(row)
            )
            yield (
                f"<tr>{''.join(cells)}</tr>" if at else f"<thead><tr>{''.join(cells)}</tr></thead>"
            )
    yield "</table>"
