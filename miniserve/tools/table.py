"""Aligns rows of cells in columns, for the tables that the commands print.

rich's own table cannot have notes between its rows, and it wraps or cuts cells to fit the terminal.
"""

from collections.abc import Collection, Sequence

from rich.text import Text


def align_columns(
    rows: Sequence[Sequence[str | Text]],
    *,
    left_aligned: Collection[int] = (),
    min_width: int = 0,
    separator: str = "  ",
) -> list[Text]:
    """Return one line for each row, with each cell padded to the width of its column.

    `left_aligned` holds the indexes of the columns that align left. The others align right.
    """
    cells = [[Text.assemble(cell) for cell in row] for row in rows]
    for index, column in enumerate(zip(*cells, strict=True)):
        width = max(min_width, *(cell.cell_len for cell in column))
        for cell in column:
            cell.align("left" if index in left_aligned else "right", width)
    return [Text(separator).join(row) for row in cells]
