"""Reads the payload of each leaf format, checks it, and finds its ops and effects."""
