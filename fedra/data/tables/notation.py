"""How a site writes numbers and dates. What it does not say is worked out from the cells."""

import attrs
from attrs import validators

DECIMAL_MARKS = (".", ",")
THOUSANDS_MARKS = (",", ".", " ", "'")
DATE_ORDERS = ("dmy", "mdy")


@attrs.frozen
class Notation:
    """The conventions of one file.

    Attributes:
        has_decimal_commas: Whether some cell of the file, such as 1,5, can only have one.
        has_stored_numbers: Whether the column's numbers were stored as numbers, as in a workbook,
            so that their points are certain to be decimal points.
    """

    decimal: str = attrs.field(default=".", validator=validators.in_(DECIMAL_MARKS))
    thousands: str | None = attrs.field(
        default=None, validator=validators.in_((None, *THOUSANDS_MARKS))
    )
    date_order: str | None = attrs.field(
        default=None, validator=validators.in_((None, *DATE_ORDERS))
    )
    has_decimal_commas: bool = False
    has_stored_numbers: bool = False
