"""How a task tells the reader about its own forms of data, such as a BEIR folder or SQuAD's JSON."""

from pathlib import Path
from typing import TYPE_CHECKING

from hfquant.data.samples import Samples
from hfquant.data.tables import Table

if TYPE_CHECKING:
    from hfquant.data import Reader


class Schema:
    """Each `read_` method returns None for data that is not in its form, which is then read in the general way."""

    def prepare(self, table: Table) -> Table:
        """The table as it is to be read, whether by `read_table` or in the general way."""
        return table

    def read_path(self, path: Path, reader: "Reader") -> Samples | None:
        """A file or a folder that exists."""
        return None

    def read_table(self, table: Table, name: str, reader: "Reader") -> Samples | None:
        """At least one row, from a file, a Hub dataset or Python."""
        return None
