"""The parts of a report page. Plain values are escaped; only `Markup` passes as HTML."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from markupsafe import Markup, escape
from PIL import Image

from hwgen.templates import render_template

# Okabe and Ito's colours, which stay distinct to colour-blind readers.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#f0e442")


def render_page(title: str, *parts: Markup) -> str:
    """A whole page, which loads nothing from elsewhere."""
    return render_template("reports/page.html", title=escape(title), body=Markup("\n").join(parts))


def render_section(heading: str, *parts: Markup | str) -> Markup:
    """A heading over its parts. Plain text becomes a paragraph."""
    blocks = (p if isinstance(p, Markup) else Markup("<p>{}</p>").format(p) for p in parts)
    return Markup("<section><h2>{}</h2>\n{}\n</section>").format(heading, Markup("\n").join(blocks))


def render_headlines(metrics: Mapping[str, object]) -> Markup:
    """Large numbers, each over its label."""
    item = Markup("<div><dt>{}</dt><dd>{}</dd></div>")
    items = (item.format(label, _format_value(value)) for label, value in metrics.items())
    return Markup('<dl class="headlines">{}</dl>').format(Markup().join(items))


def render_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    """Numeric columns align right. None is a missing value, and shows as a dash."""
    body = [list(map(_format_value, row)) for row in rows]
    css_classes = [
        "number" if all(row[column].lstrip("-+")[:1] in "0123456789–" for row in body) else "text"
        for column in range(len(header))
    ]

    def render_row(tag: str, cells: Sequence[str]) -> Markup:
        cell = Markup('<{0} class="{1}">{2}</{0}>')
        joined = Markup().join(
            cell.format(tag, *pair) for pair in zip(css_classes, cells, strict=True)
        )
        return Markup("<tr>{}</tr>\n").format(joined)

    lines = Markup().join([render_row("th", header), *(render_row("td", row) for row in body)])
    return Markup('<div class="scroll"><table>\n{}</table></div>').format(lines)


def render_bar(fraction: float, label: object) -> Markup:
    """A table cell: a bar `fraction` of the full length, with `label` beside it."""
    template = Markup('<span class="bar"><span style="width:{:.1%}"></span></span> {}')
    return template.format(min(fraction, 1), _format_value(label))


def render_image(pixels: np.ndarray, caption: str) -> Markup:
    """[row, column] or [row, column, RGB] bytes, enlarged without smoothing."""
    png = io.BytesIO()
    Image.fromarray(pixels).save(png, "PNG")
    template = Markup('<figure><img src="data:image/png;base64,{0}" alt="{1}">')
    template += Markup("<figcaption>{1}</figcaption></figure>")
    return template.format(base64.b64encode(png.getvalue()).decode(), caption)


def render_gallery(images: Iterable[Markup]) -> Markup:
    return Markup('<div class="gallery">{}</div>').format(Markup("\n").join(images))


def _format_value(value: object) -> str:
    if value is None:
        return "–"
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    if isinstance(value, float | np.floating):
        return f"{value:,.0f}" if abs(float(value)) >= 100 else f"{value:.3g}"
    return value if isinstance(value, Markup) else str(value)
