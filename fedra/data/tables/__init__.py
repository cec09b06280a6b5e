"""Tables of all clients' rows, and how they are read from files. They live where the data is."""
