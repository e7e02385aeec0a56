"""An offline report as text for a terminal."""

from evenhand_analysis.formatting import aligned, one_line
from evenhand_analysis.offline.sections import OfflineReport, Section, sections_of
from evenhand_analysis.render.canvas import BOLD, DIM, STYLES, Canvas


def render(report: OfflineReport, width: int = 80, colour: bool = False, per_topic: bool = False) -> str:
    canvas = Canvas(width, colour)
    for section in sections_of(report, per_topic):
        _section(canvas, section)
    canvas.lines.append("")
    canvas.prose(" ".join(report.notes), 0, "", DIM)
    return "\n".join(line.rstrip() for line in canvas.lines).strip("\n")


def _section(canvas: Canvas, section: Section) -> None:
    if section.title:
        canvas.heading(one_line(section.title))
    if section.verdict:
        label = f"  {section.verdict.upper()}"
        canvas.prose(section.summary, len(label) + 2, label, BOLD, STYLES.get(section.verdict))
    elif section.title:
        canvas.prose(section.summary)
    else:
        canvas.prose(section.summary, 0, "", BOLD)
    for label, text in section.parts:
        canvas.prose(text, 14, f"  {label}", DIM)
    if section.checks:
        canvas.lines.append("")
    for check in section.checks:
        canvas.prose(f"{check.detail} {check.advice or ''}", 8, f"  {check.status}", STYLES.get(check.status))
    for table in section.tables:
        header, *rows = (f"  {line}" for line in aligned([list(map(one_line, row)) for row in table]))
        canvas.lines += ["", canvas.paint(header, DIM), *rows]
    if section.remarks:
        canvas.lines.append("")
    for remark in section.remarks:
        canvas.prose(remark)
