"""Max-min fair sharing of links."""

from __future__ import annotations

import numpy as np

from collsim.ir import Array
from collsim.network.topology.links import Routes

_TIE = 1 + 1e-9
# How many link crossings are looked at before the flows still under way are timed by a bound.
_EFFORT = 1 << 21
_EFFORT_OF_A_PASS = 1 << 9
_SPARSE = 8  # with so many possible ids for each one given, sorting is quicker than marking


def largest(owners: Array, values: Array, count: int) -> Array:
    """For each of `count` owners the largest of its values, or 0."""
    found = np.zeros(count)
    np.maximum.at(found, owners, values)
    return found


def renumbered(ids: Array, count: int) -> tuple[Array, Array]:
    """Those of `count` ids that occur, in order, and the place of each of `ids` among them."""
    if count > _SPARSE * len(ids):
        return np.unique(ids, return_inverse=True)
    occurs = np.zeros(count, bool)
    occurs[ids] = True
    return np.flatnonzero(occurs), (occurs.cumsum() - 1)[ids]


def drain_times(routes: Routes, sizes: Array, capacity: Array) -> Array:
    """For each flow, how long the busiest of its links takes to carry all of its load."""
    busy = np.bincount(routes.links, sizes[routes.flows], len(capacity)) / capacity
    return largest(routes.flows, busy[routes.links], len(sizes))


def fair_rates(routes: Routes, demands: Array, capacity: Array, count: int) -> tuple[Array, int]:
    """The rates at which no flow can gain but from a slower one, and the passes that it took.

    At rate r, a flow takes `r * demands[i]` of link `routes.links[i]`.
    """
    rates, passes = np.zeros(count), 0
    flows, links = routes
    while len(flows):
        offers = np.bincount(links, demands, len(capacity))[links] / capacity[links]
        worst = largest(flows, offers, count)
        # A link is a bottleneck once none of its flows is held back harder by another.
        is_bottleneck = largest(links, worst[flows], len(capacity))[links] <= offers * _TIE
        is_settled = np.zeros(count, bool)
        is_settled[flows[is_bottleneck]] = True
        rates[is_settled] = 1 / worst[is_settled]
        done = is_settled[flows]
        taken = np.bincount(links[done], demands[done] * rates[flows[done]], len(capacity))
        capacity = np.maximum(capacity - taken, capacity * 1e-12)
        flows, links, demands, passes = flows[~done], links[~done], demands[~done], passes + 1
    return rates, passes


def finish_times(routes: Routes, sizes: Array, capacity: Array) -> tuple[Array, bool]:
    """When each flow ends if all start at once, and whether that is exact.

    Whenever a flow ends, the others share the links anew.
    """
    used, links = renumbered(routes.links, len(capacity))
    routes, capacity = Routes(routes.flows, links), capacity[used]
    left, finish, now, effort = sizes.astype(float), np.zeros(len(sizes)), 0.0, 0
    while True:
        is_active = left[routes.flows] > 0
        routes = Routes(routes.flows[is_active], routes.links[is_active])
        if not len(routes.flows):
            return finish, True
        if effort > _EFFORT:
            return np.where(left > 0, now + drain_times(routes, left, capacity), finish), False
        rates, passes = fair_rates(routes, np.ones(len(routes.flows)), capacity, len(sizes))
        effort += passes * (len(routes.flows) + _EFFORT_OF_A_PASS)
        active = np.flatnonzero(rates)
        needs = left[active] / rates[active]
        step = needs.min()
        now += step
        left[active] = np.where(needs <= step * _TIE, 0, left[active] - rates[active] * step)
        finish[active] = now
