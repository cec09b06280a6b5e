"""Shows rows of text as a table, for a terminal, a notebook or a spreadsheet. Text stays text."""

import html
from collections.abc import Sequence
from typing import Any

Rows = Sequence[Sequence[str]]


def as_text(rows: Rows, *, labels: int = 1) -> str:
    """The first row is the header. The first `labels` columns align left, and the others right."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]

    def line(row: Sequence[str]) -> str:
        padded = (
            cell.ljust(widths[at]) if at < labels else cell.rjust(widths[at])
            for at, cell in enumerate(row)
        )
        return "  ".join(padded).rstrip()

    return "\n".join(map(line, cells))


def as_html(rows: Rows) -> str:
    def line(tag: str, row: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"

    body = "".join(line("td", row) for row in rows[1:])
    return f"<table><thead>{line('th', rows[0])}</thead><tbody>{body}</tbody></table>"


def printable(text: str) -> str:
    """Escapes text from a file or a peer, so that no control character reaches the terminal."""
    return text if text.isprintable() else repr(text)


def for_spreadsheet(cell: Any) -> Any:
    """Puts a quote before text that starts like a formula, which a spreadsheet would run."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell
