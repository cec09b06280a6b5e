"""A reader for each kind of source. Each gives columns by name, on the machine that has them."""
