"""Builds small programs, and picks their reports apart."""

import re

import fedra as fd
from fedra import review

ROWS = "float32[?]"


def summed(leaf, rows=ROWS, chosen=None, aggregate=fd.federated_sum):
    """A program that applies a leaf to each client's rows, and to any value of the driver's."""
    if chosen is None:

        def study(ages):
            return aggregate(fd.federated_map(leaf, ages))

        return fd.federated_computation(study, f"{{{rows}}}@CLIENTS")

    def study(ages, choice):
        return aggregate(fd.federated_map(leaf, (ages, fd.federated_broadcast(choice))))

    return fd.federated_computation(study, f"{{{rows}}}@CLIENTS", f"{chosen}@SERVER")


def report(program, **options):
    return "\n".join(review.report(getattr(program, "definition", program), **options))


def section(program, heading):
    text = report(program).partition(f"\n\n{heading}\n")[2].partition("\n\n")[0]
    return [line.strip() for line in text.splitlines()]


def warnings(program):
    return set(re.findall(r"(?m)^  ! (.*?):", report(program)))
