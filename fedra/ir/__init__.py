"""The intermediate representation: programs, their leaves, and the operators between them."""
