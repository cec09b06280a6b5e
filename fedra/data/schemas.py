"""The columns that several sites have, side by side, as the driver sees them."""

from collections.abc import Iterator, Mapping

import attrs

from fedra.data.tables.cells import EMPTY
from fedra.data.tables.headings import fold
from fedra.text_tables import as_html, as_text

_ABSENT = "-"
_MARK = "differs"


@attrs.frozen(repr=False)
class Schemas(Mapping[str, Mapping[str, str]]):
    """For each site, what each of its columns holds. It prints as a table."""

    _by_site: Mapping[str, Mapping[str, str]]

    @property
    def differences(self) -> list[str]:
        """The columns that some site lacks, or has in another type. An empty one fits any type."""
        return [name for name, *_, mark in self.rows() if mark]

    def rows(self) -> list[list[str]]:
        """For each column: its name, its type at each site, and a mark if those differ."""
        names = {fold(name): name for own in list(self.values())[::-1] for name in own}
        sites = [{fold(name): type_ for name, type_ in own.items()} for own in self.values()]
        rows = []
        for key in dict.fromkeys(key for site in sites for key in site):
            types = [site.get(key, _ABSENT) for site in sites]
            differs = _ABSENT in types or len(set(types) - {EMPTY}) > 1
            rows.append([names[key], *types, _MARK if differs else ""])
        return rows

    def __getitem__(self, site: str) -> Mapping[str, str]:
        return self._by_site[site]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_site)

    def __len__(self) -> int:
        return len(self._by_site)

    def __repr__(self) -> str:
        return as_text([["column", *self, ""], *self.rows()], labels=len(self) + 2)

    def _repr_html_(self) -> str:
        return as_html([["column", *self, ""], *self.rows()])
