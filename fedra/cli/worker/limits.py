"""How much of a worker its drivers may use."""

import attrs
import click

from fedra.cli.parameters import bundled, size
from fedra.ir.program import MAX_NESTING
from fedra.worker.service import Budget
from fedra.worker.worker import DEFAULT_MAX_SESSIONS


@attrs.frozen
class Limits:
    max_message_size: int
    max_value_size: int
    max_memory: int
    cache_size: int
    max_state_size: int
    max_nesting: int
    max_sessions: int
    max_handles: int


limit_options = bundled(
    "limits",
    Limits,
    click.option(
        "--max-message-size",
        type=size,
        metavar="SIZE",
        default="4GiB",
        help="The largest message, either way.",
    ),
    click.option(
        "--max-value-size",
        type=size,
        metavar="SIZE",
        default="4GiB",
        help="The largest argument or result.",
    ),
    click.option(
        "--max-memory",
        type=size,
        metavar="SIZE",
        default="16GiB",
        help="The most that all drivers together may keep here, compiled programs included. "
        "What an op needs is extra.",
    ),
    click.option(
        "--cache-size",
        type=size,
        metavar="SIZE",
        default="1GiB",
        help="What one driver may leave here between calls.",
    ),
    click.option(
        "--max-state-size",
        type=size,
        metavar="SIZE",
        default="16GiB",
        help="The most client state that is kept.",
    ),
    click.option(
        "--max-nesting",
        type=click.IntRange(1, MAX_NESTING),
        default=MAX_NESTING,
        help="How deep a program may nest functions.",
    ),
    click.option(
        "--max-sessions",
        type=click.IntRange(1),
        default=DEFAULT_MAX_SESSIONS,
        help="How many drivers at a time.",
    ),
    click.option(
        "--max-handles",
        type=click.IntRange(1),
        default=Budget().max_handles,
        help="How many values and calls a session may have at a time.",
    ),
)
