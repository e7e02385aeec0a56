"""Lines of wrapped, optionally coloured text for a terminal."""

import textwrap

from evenhand_analysis import formatting

BOLD, DIM, _RED, _GREEN, _YELLOW = "1", "2", "31", "32", "33"
STYLES = (
    dict.fromkeys(("ship", "better", "pass", "reliable"), _GREEN)
    | dict.fromkeys(("hold", "worse", "fail", "unreliable"), _RED)
    | dict.fromkeys(("inconclusive", "warn"), _YELLOW)
)


class Canvas:
    def __init__(self, width: int, colour: bool) -> None:
        self.width, self._colour = min(max(width, 80), 110), colour
        self.lines: list[str] = []

    def paint(self, text: str, *styles: str | None) -> str:
        codes = ";".join(filter(None, styles))
        return f"\x1b[{codes}m{text}\x1b[0m" if self._colour and codes and text else text

    def heading(self, text: str, right: str = "") -> None:
        gap = " " * (self.width - len(text) - len(right)) if right else ""
        self.lines += ["", self.paint(text, BOLD) + gap + self.paint(right, DIM)]

    def prose(self, text: str, indent: int = 2, label: str = "", *styles: str | None) -> None:
        """Wrapped, with `label` in the margin. The styles go to the label, or without one to the text."""
        lines = textwrap.wrap(formatting.one_line(text), self.width - indent, break_on_hyphens=False)
        for index, line in enumerate(lines):
            if label and not index:
                self.lines.append(self.paint(label, *styles) + " " * (indent - len(label)) + line)
            else:
                self.lines.append(" " * indent + (line if label else self.paint(line, *styles)))
