"""The principal of a request, and its role."""

from collections.abc import Collection
from typing import Literal

from pydantic import BaseModel, Field

from evenhand.errors import InvalidInput

Role = Literal["caller", "viewer", "editor", "admin"]

_INCLUDES: dict[Role, tuple[Role, ...]] = {
    "caller": ("caller",),
    "viewer": ("viewer",),
    "editor": ("viewer", "editor"),
    "admin": ("viewer", "editor", "admin"),
}
_SELF_DECLARED = " (self-declared)"


class Forbidden(InvalidInput):
    """The principal is known, and may not do this."""


class Principal(BaseModel, frozen=True):
    name: str
    role: Role
    groups: tuple[str, ...] = ()
    verified: bool = Field(True, description="False for a shared secret, which does not say who holds it.")

    def has(self, role: Role) -> bool:
        """A caller stands apart: it reads no results, and no other role sends events."""
        return role in _INCLUDES[self.role]

    def is_among(self, owners: Collection[str]) -> bool:
        return any(owner in self.groups or same_name(owner, self.name) for owner in owners)

    def author(self, declared: str = "") -> str:
        """The name that the history records. Only the holder of a shared secret can declare one."""
        declared = "".join(filter(str.isprintable, declared)).strip()
        return declared + _SELF_DECLARED if declared and not self.verified else self.name


SHARED_ADMIN = Principal(name="admin", role="admin", verified=False)
SHARED_CALLER = Principal(name="api-key", role="caller", verified=False)


def same_name(one: str, other: str) -> bool:
    """A provider and a config may not agree on the case of an address.

    Only ASCII is folded, since Unicode's rules would let the Kelvin sign pass for a k.
    """
    return one.encode(errors="replace").lower() == other.encode(errors="replace").lower()


def is_reserved(name: str) -> bool:
    """Whether the history would show this name as someone else's."""
    others = (SHARED_ADMIN.name, SHARED_CALLER.name, "guardrail", "ramp", "dashboard", "evenhand")
    return name.strip().lower() in others or name.endswith(_SELF_DECLARED)


def split_author(author: str) -> tuple[str, bool]:
    """A recorded author's name, and whether it is self-declared."""
    return author.removesuffix(_SELF_DECLARED), author.endswith(_SELF_DECLARED)


def lacking_role(principal: Principal, role: Role) -> str:
    """Why the principal may not do what needs this role, or "" if it may."""
    if principal.has(role):
        return ""
    return f"This needs the {role} role, and {principal.name} has the {principal.role} role."
