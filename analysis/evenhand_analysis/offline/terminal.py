"""An offline report as text for a terminal."""

from evenhand_analysis.offline.layout import OfflineReport, Section, layout
from evenhand_analysis.page import BOLD, DIM, STYLES, Page
from evenhand_analysis.phrases import printable


def render(report: OfflineReport, width: int = 80, colour: bool = False, per_topic: bool = False) -> str:
    page = Page(width, colour)
    for section in layout(report, per_topic):
        _section(page, section)
    page.lines.append("")
    page.prose(" ".join(report.notes), 0, "", DIM)
    return "\n".join(line.rstrip() for line in page.lines).strip("\n")


def _section(page: Page, section: Section) -> None:
    if section.title:
        page.heading(printable(section.title))
    if section.verdict:
        label = f"  {section.verdict.upper()}"
        page.prose(section.summary, len(label) + 2, label, BOLD, STYLES.get(section.verdict))
    elif section.title:
        page.prose(section.summary)
    else:
        page.prose(section.summary, 0, "", BOLD)
    for label, text in section.parts:
        page.prose(text, 14, f"  {label}", DIM)
    if section.checks:
        page.lines.append("")
    for check in section.checks:
        page.prose(f"{check.detail} {check.advice or ''}", 8, f"  {check.status}", STYLES.get(check.status))
    for table in section.tables:
        _table(page, [[printable(cell) for cell in row] for row in table])
    if section.remarks:
        page.lines.append("")
    for remark in section.remarks:
        page.prose(remark)


def _table(page: Page, table: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    header, *rows = ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    page.lines += ["", page.paint(header, DIM), *rows]
