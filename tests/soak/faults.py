"""Injects every kind of fault that an object has a method for."""

import itertools
import random


def kinds_of(maker):
    return [name for name in vars(type(maker)) if not name.startswith("_")]


def inject(maker, stop, count, pause=0.0):
    """Goes through the kinds in ever new orders, until `stop` is set. `count` is told of each."""
    rng, kinds = random.Random(type(maker).__name__), kinds_of(maker)
    for kind in itertools.chain.from_iterable(iter(lambda: rng.sample(kinds, len(kinds)), None)):
        if stop.wait(rng.uniform(0, 2 * pause)):
            return
        getattr(maker, kind)(rng)
        count(kind)
