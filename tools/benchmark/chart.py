"""The headline rates as an SVG: a panel for each workload, with 16-bit weights above int8."""

from collections.abc import Iterator
from html import escape

from .report import QUICK, rate_text
from .results import Results
from .suites import INT8_PEERS, PEERS_16_BIT

_WORKLOADS = ("decode", "prefill", "prefill4k", "batch16", "beam4")
_MARGIN, _LABELS, _PANEL, _LONGEST_BAR, _ROW = 16, 144, 140, 90, 20
# It brings its own background, since an image cannot know that of its page.
_STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.bold { font-weight: 600 } .page { fill: #ffffff } .ours { fill: #2f7de1 } .peer { fill: #8c959f }
@media (prefers-color-scheme: dark) { text { fill: #e6edf3 } .page { fill: #0d1117 } }
"""


def _text(x: float, y: float, text: str, bold: bool = False) -> str:
    style = ' class="bold"' if bold else ""
    return f'<text x="{x:.0f}" y="{y}"{style}>{escape(text)}</text>'


def _panel(results: Results, workload: str, x: int, rows: dict[str, int]) -> Iterator[str]:
    """Bars start at zero, and both groups share the panel's scale."""
    rates = {system: best.rate for system in rows if (best := results.best(system, workload))}
    for system, y in rows.items():
        if system not in rates:
            yield _text(x, y, "no figure" if results.tried(system, workload) else "not run")
            continue
        ours = system not in (*PEERS_16_BIT, *INT8_PEERS)
        length = _LONGEST_BAR * rates[system] / max(rates.values())
        yield f'<rect class="{"ours" if ours else "peer"}" x="{x}" y="{y - 12}" width="{length:.1f}" height="14"/>'
        yield _text(x + length + 5, y, rate_text(rates[system]), bold=ours)


def render(results: Results) -> str:
    setup = f"SmolLM2-135M, {results.threads} threads, {results.machine.get('CPU', 'unknown CPU')}"
    title = QUICK if results.quick else f"Tokens a second: {setup}"
    parts, rows = [_text(_MARGIN, 26, title, bold=True)], {}
    y = header = 56
    suffix = "-bf16" if results.has_bf16 else ""
    groups = {"16-bit": (f"paddlegen{suffix}", *PEERS_16_BIT), "int8": (f"paddlegen-int8{suffix}", *INT8_PEERS)}
    for group, systems in groups.items():
        parts.append(_text(_MARGIN, y, group, bold=True))
        for system in systems:
            rows[system] = y = y + _ROW
            parts.append(_text(_MARGIN + 8, y, system))
        y += _ROW + 8
    workloads = [name for name in _WORKLOADS if any(series.workload == name for series in results.series)]
    for place, workload in enumerate(workloads):
        x = _MARGIN + _LABELS + place * _PANEL
        parts += [_text(x, header, workload, bold=True), *_panel(results, workload, x, rows)]
    width, height = 2 * _MARGIN + _LABELS + len(workloads) * _PANEL, max(rows.values()) + _MARGIN
    lines = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}">',
        f"<title>{escape(title)}</title>",
        f"<style>{_STYLE}</style>",
        f'<rect class="page" width="{width}" height="{height}" rx="6"/>',
        *parts,
        "</svg>\n",
    )
    return "\n".join(lines)
