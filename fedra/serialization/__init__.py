"""Types, programs and values to and from bytes."""
