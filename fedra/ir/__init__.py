"""The intermediate representation: programs, their leaves, and the operators between them.

The driver builds a program by tracing. A worker builds it again from bytes, under the same typing
rules.
"""
