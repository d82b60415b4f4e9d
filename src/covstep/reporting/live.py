"""What only a real terminal gets: colour, ruled tables and a progress bar."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

_STYLES = {
    "added": "bold green",
    "removed": "bold red",
    "undecided": "bold yellow",
    "skipped": "dim",
}


class Live:
    """A console with one progress bar beneath what is printed."""

    def __init__(self) -> None:
        self._console = Console(highlight=False, markup=False, emoji=False)
        columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
        self.progress = Progress(
            *columns,
            TimeElapsedColumn(),
            TextColumn("{task.fields[left]}"),
            TextColumn("{task.fields[detail]}", markup=False),
            console=self._console,
            transient=True,
        )
        self.task = self.progress.add_task("starting", total=None, left="", detail="")

    def say(self, text: str, style: str | None) -> None:
        self._console.print(Text(text, style=style or ""))

    def table(
        self, header: Sequence[str], rows: Sequence[Sequence[str]], right: Sequence[bool]
    ) -> None:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False)
        for name, is_number in zip(header, right):
            table.add_column(Text(name), justify="right" if is_number else "left", overflow="fold")
        for row in rows:
            table.add_row(*map(Text, row), style=_STYLES.get(row[-1].partition(":")[0]))
        self._console.print(table)
