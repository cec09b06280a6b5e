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
        has_decimal_commas: Whether the file shows that 1,234 has one.
        may_have_decimal_commas: Whether the dataset shows that 1.234 could be over a thousand.
        is_comma_separated: Whether commas are between the file's fields.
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
    may_have_decimal_commas: bool = False
    is_comma_separated: bool = False
    has_stored_numbers: bool = False
