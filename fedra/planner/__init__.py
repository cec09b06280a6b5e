"""Cuts a program at its communication points, into server stages and client stages."""
