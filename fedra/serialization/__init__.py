"""Converts types, programs and values to and from bytes, for files and for the network.

Drivers and workers both use it. What is read may come from an untrusted peer, so decoding checks
everything, and raises a `FormatError` for damaged input.
"""
