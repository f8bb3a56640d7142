"""Replaces attributes of a stock model in a way that can be undone."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Self


class _Patch(NamedTuple):
    owner: Any
    name: str
    original: Any
    replacement: Any
    shadows_class: bool  # the original is the class's, so deleting the owner's attribute brings it back


class Patches:
    """Replaces attributes. As a context manager, it restores them at the end."""

    def __init__(self) -> None:
        self._patches: list[_Patch] = []
        self._is_applied = True

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Raises AttributeError if `owner` has no such attribute, as when its library has renamed it."""
        original = getattr(owner, name)
        was_own = name in vars(owner)
        setattr(owner, name, value)
        # A property, or a submodule of a torch module, is stored elsewhere, and must be set again to be restored.
        shadows_class = not was_own and name in vars(owner)
        self._patches.append(_Patch(owner, name, original, value, shadows_class))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._switch(False)

    def _switch(self, on: bool) -> None:
        if on == self._is_applied:
            return
        self._is_applied = on
        if on:
            for patch in self._patches:
                setattr(patch.owner, patch.name, patch.replacement)
            return
        for patch in reversed(self._patches):
            if patch.shadows_class:
                vars(patch.owner).pop(patch.name, None)
            else:
                setattr(patch.owner, patch.name, patch.original)

    @contextmanager
    def applied(self, on: bool = True) -> Iterator[None]:
        """Within the block the patches are on, or off. Afterwards they are as they were."""
        before = self._is_applied
        self._switch(on)
        try:
            yield
        finally:
            self._switch(before)

    def lifted(self) -> AbstractContextManager[None]:
        """Within the block the attributes have their original values."""
        return self.applied(on=False)
