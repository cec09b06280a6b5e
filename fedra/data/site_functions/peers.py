"""The site functions by which Ray's actors pass partial aggregates to one another.

They declare nothing about what they reveal, so a worker that guards a site's data refuses them.
"""

import attrs

from fedra.data.site_functions.base import Reach, SiteFunction
from fedra.types import FunctionType, StructType, Type


@attrs.frozen(slots=False)
class Offer(SiteFunction):
    """Lets peers fetch its argument by a ticket, for as long as the driver keeps that value."""

    reach = Reach.CHANGES_SITE

    offered: Type
    ticket: str

    @property
    def type_signature(self) -> FunctionType:
        return FunctionType(self.offered, StructType([]))


@attrs.frozen(slots=False)
class PairWithOffer(SiteFunction):
    """Makes the argument of a merge from this actor's partial aggregate and one that a peer offers.

    Attributes:
        own: A struct of this actor's partial aggregate, and then the values the merge captures.
        state_size: How many parts, at the end of each partial aggregate, are merged.
    """

    reach = Reach.CHANGES_SITE

    own: Type
    pair: Type
    state_size: int
    peer_address: str
    ticket: str

    @property
    def type_signature(self) -> FunctionType:
        return FunctionType(self.own, self.pair)
