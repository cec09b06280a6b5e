"""A site's settings for reading one dataset. None of them ever comes from a driver."""

from collections.abc import Mapping

import attrs

from fedra.data.tables.notation import Notation


@attrs.frozen(kw_only=True)
class ReadOptions:
    """The arguments of `ClientData.from_file`, which describes them.

    Attributes:
        client_column: Like `is_lone_file`, it is filled in by `read_table`.
        is_lone_file: Whether the dataset is one file, given by its name and without a query.
    """

    delimiter: str | None = None
    decimal: str = "."
    thousands: str | None = None
    date_order: str | None = None
    skip_rows: int | None = None
    encoding: str = "utf-8"
    missing: tuple[str, ...] = ()
    table: str | None = None
    query: str | None = None
    types: Mapping[str, str] = attrs.field(factory=dict)
    client_column: str | None = None
    is_lone_file: bool = False

    def __attrs_post_init__(self) -> None:
        if self.notation.thousands == "," == self.decimal:
            raise ValueError("The comma cannot be both the decimal mark and that for thousands.")
        if self.table is not None and self.query is not None:
            raise ValueError("Give either a table or a query. A query names its tables itself.")

    @property
    def notation(self) -> Notation:
        return Notation(self.decimal, self.thousands, self.date_order)
