from functools import lru_cache

import pytest

from jointmatrix.runtime import kernel


@pytest.fixture
def small_caches(monkeypatch):
    """Only the last two variants are kept in memory."""
    for name in "_program", "_executable", "_bound":
        monkeypatch.setattr(kernel, name, lru_cache(2)(getattr(kernel, name).__wrapped__))
