"""Encodes a site function on the driver, and decodes it on the worker that is to run it.

A site function is a built-in request about a site's data or state. It travels as a kind and JSON.
"""

import functools

from cattrs.errors import BaseValidationError
from cattrs.preconf.json import JsonConverter, make_converter

from fedra.data.site_functions.base import SiteFunction
from fedra.data.site_functions.client_keyed import DrawSeeds
from fedra.data.site_functions.dataset_views import (
    Arrange,
    Census,
    DescribeColumns,
    DescribeRows,
    HeldView,
)
from fedra.data.site_functions.participation import Quorum
from fedra.data.site_functions.peers import Offer, PairWithOffer
from fedra.data.site_functions.release_terms import IsPending, NeedsSecureSums
from fedra.data.site_functions.secure_steps import Advertise, Mask, Share, Unmask
from fedra.data.state.contents import Recall, Remember
from fedra.data.state.versions import Pin
from fedra.errors import FormatError
from fedra.serialization import worker_pb2 as pb
from fedra.types import Type, to_type

_KINDS: dict[str, type[SiteFunction]] = {
    "arrange": Arrange,
    "held": HeldView,
    "census": Census,
    "quorum": Quorum,
    "describe": DescribeRows,
    "schema": DescribeColumns,
    "terms": NeedsSecureSums,
    "pending": IsPending,
    "seeds": DrawSeeds,
    "recall": Recall,
    "remember": Remember,
    "pin": Pin,
    "advertise": Advertise,
    "share": Share,
    "mask": Mask,
    "unmask": Unmask,
    "offer": Offer,
    "pair": PairWithOffer,
}


def encode_site_function(function: SiteFunction) -> pb.Operation.View:
    kind = next(name for name, class_ in _KINDS.items() if isinstance(function, class_))
    return pb.Operation.View(kind=kind, json=_converter().dumps(function))


def decode_site_function(message: pb.Operation.View) -> SiteFunction:
    try:
        return _converter().loads(message.json, _KINDS[message.kind])
    except (KeyError, ValueError, TypeError, RecursionError, BaseValidationError):
        raise FormatError("A request for client data is damaged.") from None


@functools.cache
def _converter() -> JsonConverter:
    converter = make_converter()
    converter.register_unstructure_hook(Type, str)
    converter.register_structure_hook(Type, lambda notation, _: to_type(str(notation)))
    # A notary is the site's own. It is never sent, and a driver cannot supply one.
    converter.register_unstructure_hook(Advertise, lambda step: {"fewest": step.fewest})
    converter.register_structure_hook(Advertise, lambda fields, _: Advertise(int(fields["fewest"])))
    return converter
