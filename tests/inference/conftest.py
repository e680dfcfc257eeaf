"""All data in these tests are generated."""

import numpy as np
import pytest


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.fixture
def line(rng):
    x, z = rng.uniform(1, 5, (2, 25))
    return {"x": x, "z": z, "y": 3 + 2 * x - 0.5 * z + rng.normal(0, 0.4, 25)}


@pytest.fixture
def decay(rng):
    t = np.linspace(0, 5, 20)
    return {"t": t, "y": 3 * np.exp(-0.7 * t) + 0.5 + rng.normal(0, 0.15, 20)}
