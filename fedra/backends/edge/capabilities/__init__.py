"""The tables of which ops a backend supports for which dtypes, and the probing that fills them.

Drivers and workers read the tables. `fedra backends probe` writes one for the machine it runs on.
"""
