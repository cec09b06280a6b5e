"""The backends for phones and other devices, and the tables of the ops that each engine has."""
