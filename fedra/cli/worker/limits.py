"""The options that limit how much of a worker's memory and disk its drivers may use."""

import attrs
import click

from fedra.cli.parameters import Decorator, option_group, size
from fedra.ir.program import MAX_NESTING
from fedra.worker.budget import Budget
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


def _size_option(flag: str, default: str, text: str) -> Decorator:
    return click.option(flag, type=size, metavar="SIZE", default=default, help=text)


limit_options = option_group(
    "limits",
    Limits,
    _size_option("--max-message-size", "4GiB", "The largest message, either way."),
    _size_option("--max-value-size", "4GiB", "The largest argument or result."),
    _size_option(
        "--max-memory",
        "16GiB",
        "The most that all drivers together may keep here, compiled programs included. "
        "What an op needs is extra.",
    ),
    _size_option("--cache-size", "1GiB", "What one driver may leave here between calls."),
    _size_option("--max-state-size", "16GiB", "The most client state that is kept."),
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
