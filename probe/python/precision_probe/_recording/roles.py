"""The roles of a framework's own classes of module, and of the classes that derive from them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType

from .statements import Role


class Roles:
    def __init__(self, packages: Sequence[ModuleType], classes: Mapping[Role, str], method: str) -> None:
        """`classes` lists names, which a version of the framework may lack. `method` is the one that computes."""
        self._method = method
        self._roles = {
            getattr(package, name): role
            for package in packages
            for role, names in classes.items()
            for name in names.split()
            if hasattr(package, name)
        }

    def by_class_name(self, classes: Iterable[type]) -> dict[str, Role]:
        """A dump knows a class by its name alone, so classes of one name must agree."""
        roles: dict[str, Role | None] = {}
        for kind in classes:
            role = self.of(kind)
            if roles.setdefault(kind.__name__, role) != role:
                roles[kind.__name__] = None
        return {name: role for name, role in roles.items() if role}

    def of(self, kind: type) -> Role | None:
        """A class with a method of its own may do anything: some routers are a Linear, some rotations an Embedding."""
        for base in kind.__mro__:
            if base in self._roles:
                return self._roles[base]
            if self._method in vars(base):
                break
        return None
