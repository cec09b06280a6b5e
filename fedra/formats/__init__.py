"""Readers for the payload of each leaf format, which find its ops and their effects.

The driver and the workers both use them.
"""
