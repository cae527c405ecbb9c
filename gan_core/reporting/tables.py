"""Tables as Markdown, CSV and JSON. Text cells are escaped, so they are never interpreted."""

import csv
import io
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from gan_core.outputs.output_directories import OutputDirectory
from gan_core.storage.paths import write_text

Cell = str | float | None


class Table(NamedTuple):
    """A table of results.

    Attributes:
        key: The identifier in tables.json and in the name of the CSV file.
        title: The Markdown heading.
        columns: The column headers.
        rows: The cells of each row. None is an empty cell.
    """

    key: str
    title: str
    columns: list[str]
    rows: list[list[Cell]]

    @property
    def lines(self) -> list[Sequence[Cell]]:
        """The header row, followed by the data rows."""
        return [self.columns, *self.rows]


def _format_markdown_cell(cell: Cell) -> str:
    if isinstance(cell, str):
        # An underscore inside a word is not markup, and metric names contain them.
        return re.sub(r"[\\`*\[\]<>|&~$!:@]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(cell.split()))
    if cell is None:
        return ""
    if abs(cell) < 2:
        return f"{cell:.3f}"
    return f"{cell:.1f}" if abs(cell) < 200 else f"{cell:.0f}"


def format_markdown(table: Table) -> str:
    """Return `table` as Markdown, with its title as a level 2 heading."""
    header, *rows = (f"| {' | '.join(map(_format_markdown_cell, row))} |" for row in table.lines)
    separator = "|---" * len(table.columns) + "|"
    return "\n".join([f"## {table.title}", "", header, separator, *rows, ""])


def _escape_csv_cell(cell: Cell) -> Cell:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def _to_csv(table: Table) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(_escape_csv_cell, row) for row in table.lines)
    return buffer.getvalue()


def format_table_files(tables: Sequence[Table], metadata: dict[str, Any]) -> dict[str, str]:
    """Return the text of tables.md, tables.json and a CSV file for each table, by file name."""
    rows = {
        table.key: [dict(zip(table.columns, row, strict=True)) for row in table.rows]
        for table in tables
    }
    return {
        "tables.md": "\n".join(map(format_markdown, tables)),
        "tables.json": json.dumps({"tables": rows, **metadata}, indent=2) + "\n",
        **{f"table_{table.key}.csv": _to_csv(table) for table in tables},
    }


def write_tables(
    tables: Sequence[Table], metadata: dict[str, Any], directory: OutputDirectory
) -> None:
    """Write the files of `format_table_files` as one transaction."""
    texts = format_table_files(tables, metadata)
    with directory.stage(list(texts)) as staging:
        for name, text in texts.items():
            write_text(staging / name, text)
