"""Unique names for nodes and quantizers."""


class Names:
    """Hands out each name once."""

    def __init__(self) -> None:
        self._next: dict[str, int] = {}

    def unique(self, *parts: str) -> str:
        name = stem = ".".join(filter(None, parts))
        while name in self._next:
            name = f"{stem}_{self._next[stem]}"
            self._next[stem] += 1
        self._next[name] = 1
        return name
