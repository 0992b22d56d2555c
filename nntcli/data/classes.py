"""The order of class names."""

import re
from collections.abc import Iterable


def in_order(names: Iterable[str]) -> list[str]:
    """Natural sort: alphabetical, but 2 before 10, so that numbered classes keep their numbers."""

    def key(name: str) -> tuple[list[str | int], str]:
        parts = re.split(r"([0-9]{1,18})", name.casefold())
        return [int(part) if number % 2 else part for number, part in enumerate(parts)], name

    return sorted(set(names), key=key)
