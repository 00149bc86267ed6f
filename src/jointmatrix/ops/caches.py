"""The bound on what the ops remember of earlier calls."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

KEPT = 1024


def keep(table: dict[Any, Any], key: Hashable, value: Any) -> None:
    """A full table starts again, so that a look-up stays a plain dictionary's."""
    if len(table) >= KEPT:
        table.clear()
    table[key] = value
