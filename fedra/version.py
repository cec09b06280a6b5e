"""The version of Fedra."""

__version__ = "0.1.0"
