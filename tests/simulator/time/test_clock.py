"""A timer rings for exactly what is due, however its deadlines were set and lifted."""

import random

import numpy as np
import pytest

from hangsim.simulator.time.clock import Clock, Phase, Timer

SIZE = 4
LONG = 10_000


@pytest.mark.parametrize("size", [SIZE, LONG])
@pytest.mark.parametrize("seed", range(40))
def test_timer_rings_as_a_plain_table_of_deadlines_would(seed, size):
    rng, clock, table = random.Random(seed), Clock(0, size, horizon=10**6), {}
    changes_left = iter(range(200))

    def change():
        for _ in zip(range(rng.randrange(4)), changes_left, strict=False):
            which = rng.choices(range(SIZE), k=rng.randint(1, 3))
            which += range(size // 2) if rng.random() < 0.02 else ()
            if rng.random() < 0.3:
                timer.clear(np.array(which))
                for each in which:
                    table.pop(each, None)
            else:
                due = clock.now + rng.randrange(30)
                timer.set(np.array(which), due)
                table.update(dict.fromkeys(which, due))

    def ring(expired):
        assert min(table.values()) == clock.now
        assert expired.tolist() == sorted(each for each in table if table[each] == clock.now)
        for each in expired.tolist():
            del table[each]
        change()

    timer = Timer(clock, size, Phase.RUN, ring)
    for time in range(0, 1000, 20):
        clock.at(time, Phase.CLOSE, change)
    clock.run()
    assert not table


def test_deadlines_go_with_their_owners_however_often_some_are_gone():
    rng, clock = np.random.default_rng(0), Clock(0, LONG, horizon=10**6)
    owners, alive = rng.integers(LONG, size=2 * LONG), np.ones(LONG, np.bool_)
    timer = Timer(clock, owners.size, Phase.RUN, lambda _: None, owners)
    for turn, gone in enumerate(rng.permutation(LONG)[:300].reshape(-1, 3)):
        if turn % 60 == 0:
            timer.set(np.arange(owners.size), 5)
        alive[gone] = False
        clock.forget(gone, alive)
        assert ((timer.due == 5) == alive[owners]).all()
