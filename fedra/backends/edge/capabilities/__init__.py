"""Which ops a backend has for which dtypes: the tables, and the probing that fills them."""
