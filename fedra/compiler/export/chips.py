"""The chips that LiteRT has plugins for, and a user's choice of one, on the driver."""

from pathlib import Path

import attrs


@attrs.frozen
class _Vendor:
    """A chip maker: the tool's name for it, the folder of its plugin and the package of its SDK."""

    name: str
    folder: str
    sdk_package: str


VENDORS = {
    "google": _Vendor("Google", "google_tensor", "ai_edge_litert_sdk_google_tensor"),
    "intel": _Vendor("IntelOpenVINO", "intel_openvino", "ai_edge_litert_sdk_intel"),
    "mediatek": _Vendor("MediaTek", "mediatek", "ai_edge_litert_sdk_mediatek"),
    "qualcomm": _Vendor("Qualcomm", "qualcomm", "ai_edge_litert_sdk_qualcomm"),
}

_OWN_FLAGS = (
    "--cmd",
    "--err",
    "--model",
    "--o",
    "--soc_manufacturer",
    "--soc_model",
    "--subgraphs",
)


@attrs.frozen
class Chip:
    """A vendor's chip, with the settings for running the tool for it."""

    maker: str
    model: str
    sdk: Path | None
    subgraphs: tuple[int, ...]
    flags: tuple[str, ...]

    def __attrs_post_init__(self) -> None:
        if self.maker not in VENDORS:
            known = ", ".join(VENDORS)
            raise ValueError(f"LiteRT has no plugin for {self.maker!r}. It has {known}.")
        if own := [flag for flag in self.flags if flag.partition("=")[0] in _OWN_FLAGS]:
            raise ValueError(f"Fedra sets that flag itself. Leave out {own[0]}.")
