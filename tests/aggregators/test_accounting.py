"""Secret cohorts are drawn as the accountant assumes, and sites that sit out are paid for."""

import itertools

import numpy as np
import pytest
from scipy import stats

import fedra as fd
from fedra.aggregators.accounting import Charge, epsilon_of, tipping_chance
from fedra.data import seeds, views
from fedra.data.site_functions.participation import Participation, Turnout

DELTA = 1e-5


def test_secret_draws_are_the_keyed_stream_of_blake3():
    from blake3 import blake3

    key = bytes(range(32))
    stream = blake3(b"fedra sample", key=key).digest(24)
    assert seeds.secret_draws(3, int.from_bytes(key, "little")).tobytes() == stream


def test_each_client_is_drawn_at_the_rate_and_apart_from_the_others():
    clients, rate, cohorts = 4, 0.3, 4000
    data = fd.ClientData([[0.0]] * clients)
    counts = dict.fromkeys(itertools.product([False, True], repeat=clients), 0)
    for key in range(cohorts):  # Keys that differ by one are the hardest case for a generator.
        drawn = set(data._chosen(views.PoissonSample(rate, key, is_secret=True)).ids)
        counts[tuple(client in drawn for client in range(clients))] += 1
    expected = [cohorts * rate ** sum(c) * (1 - rate) ** (clients - sum(c)) for c in counts]
    assert stats.chisquare(list(counts.values()), expected).pvalue > 0.01


def taking_part(drawn, sites, min_rows, fewest_sites):
    """The rule as the manual gives it. `sites` has the row counts of each site's clients."""
    parts = [[(s, c) for c in range(len(rows)) if (s, c) in drawn] for s, rows in enumerate(sites)]
    enough = [part for part in parts if part and sum(sites[s][c] for s, c in part) >= min_rows]
    return set().union(*enough) if len(enough) >= fewest_sites else set()


def exact_tipping_chance(sites, min_rows, fewest_sites, rate):
    everyone = [(s, c) for s, rows in enumerate(sites) for c in range(len(rows))]

    def chance_for(client):
        others, chance = [other for other in everyone if other != client], 0.0
        for size in range(len(others) + 1):
            for drawn in map(set, itertools.combinations(others, size)):
                without = taking_part(drawn, sites, min_rows, fewest_sites)
                with_it = taking_part(drawn | {client}, sites, min_rows, fewest_sites)
                if with_it - {client} != without:
                    chance += rate**size * (1 - rate) ** (len(others) - size)
        return chance

    return max(map(chance_for, everyone))


def participation_of(sites, min_rows, fewest_sites):
    def sufficient(rows):
        counts = range(1, len(rows) + 1)
        return next((n for n in counts if sum(sorted(rows)[:n]) >= min_rows), len(rows) + 1)

    turnouts = [Turnout(0, 0, fewest_sites, len(rows), sufficient(rows)) for rows in sites]
    return Participation(sum(map(len, sites)), turnouts, fewest_sites)


@pytest.mark.parametrize("seed", range(12))
def test_the_tipping_chance_bounds_that_of_every_possible_draw(seed):
    generator = np.random.default_rng(seed)
    sites = [list(generator.integers(1, 5, generator.integers(1, 4))) for _ in range(3)]
    rules = int(generator.integers(0, 7)), int(generator.integers(1, 4))
    rate = float(generator.uniform(0.05, 0.9))
    bound = tipping_chance(participation_of(sites, *rules), rate)
    assert exact_tipping_chance(sites, *rules, rate) - 1e-12 <= bound <= 1


def test_sites_without_rules_cost_nothing_more():
    assert tipping_chance(participation_of([[1, 2], [3]], 0, 1), 0.1) == 0
    assert tipping_chance(participation_of([[1] * 1000] * 2, 5, 2), 0.1) < 1e-30


def exact_delta(epsilon, noise, rate, neighbours, min_rows):
    """One round at a site of one-row clients, by integration over both entries of the sum.

    The neighbours each send (1, 0), which shows how many took part. The client sends (0, 1).
    """
    step = noise / 8
    first, second = np.arange(-8, neighbours + 8, step), np.arange(-8, 9, step)

    def density(own):
        total = np.zeros((len(first), len(second)))
        for others, is_drawn in itertools.product(range(neighbours + 1), (0, 1)):
            chance = stats.binom.pmf(others, neighbours, rate) * (rate if is_drawn else 1 - rate)
            means = (others, is_drawn * own) if others + is_drawn >= min_rows else (0, 0)
            along = stats.norm.pdf(first, means[0], noise), stats.norm.pdf(second, means[1], noise)
            total += chance * np.outer(*along)
        return total * step**2

    pairs = itertools.permutations([density(0), density(1)])
    return max(np.maximum(p - np.exp(epsilon) * q, 0).sum() for p, q in pairs)


def test_epsilon_holds_where_a_sites_minimum_gives_the_draw_away():
    noise, rate, neighbours, min_rows = 0.3, 0.02, 20, 2
    tipping = tipping_chance(participation_of([[1] * (neighbours + 1)], min_rows, 1), rate)
    charged = epsilon_of({Charge(noise, rate, tipping): 1}, DELTA)
    assert charged > epsilon_of({Charge(noise, rate): 1}, DELTA)
    assert exact_delta(charged, noise, rate, neighbours, min_rows) < DELTA
    assert exact_delta(0.7 * charged, noise, rate, neighbours, min_rows) > DELTA
