"""How a task tells the reader about its own forms of data, such as a BEIR folder or SQuAD's JSON."""

from pathlib import Path
from typing import TYPE_CHECKING

from hfquant.data.samples import Samples
from hfquant.data.tables import Table

if TYPE_CHECKING:
    from hfquant.data import Reader


class Schema:
    """A task's hooks into `Reader`. A `read_` method returns None to leave the data to the general reader."""

    def prepare(self, table: Table) -> Table:
        """Rewrites a table before it is read, whether by `read_table` or by the general reader."""
        return table

    def read_path(self, path: Path, reader: "Reader") -> Samples | None:
        """Reads a file or a folder, which exists, if it is in this task's own form."""
        return None

    def read_table(self, table: Table, name: str, reader: "Reader") -> Samples | None:
        """Reads a table if it is in this task's own form. The table has at least one row."""
        return None
