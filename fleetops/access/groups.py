"""Managing groups. A scope that is granted to a group applies to all its members."""

import re

from django.contrib.auth.models import Group
from django.db import transaction

from fleetops.access import audit
from fleetops.access.models import MAX_NAME_LENGTH, NAME_HINT, NAME_PATTERN, Event, User
from fleetops.access.permissions import ADMINISTER, Actor, require
from fleetops.errors import Refusal


@transaction.atomic
def add_group(actor: Actor, name: str) -> Group:
    require(actor, ADMINISTER)
    name = name.removeprefix("@")
    if not re.fullmatch(NAME_PATTERN, name) or len(name) > MAX_NAME_LENGTH:
        raise Refusal(
            f"Cannot add the group {name[:100]!r}. {NAME_HINT} The limit is {MAX_NAME_LENGTH} characters."
        )
    group, is_new = Group.objects.get_or_create(name=name)
    if not is_new:
        raise Refusal(f"The group {name} already exists.")
    audit.log_event(actor, Event.Topic.GRANT, f"Added the group {group}.")
    return group


@transaction.atomic
def remove_group(actor: Actor, group: Group) -> None:
    require(actor, ADMINISTER)
    audit.log_event(actor, Event.Topic.GRANT, f"Removed the group {group}, and its grants.")
    group.delete()


@transaction.atomic
def set_membership(actor: Actor, group: Group, user: User, *, member: bool) -> None:
    require(actor, ADMINISTER)
    if user.groups.contains(group) == member:
        raise Refusal(f"{user} is {'already' if member else 'not'} in the group {group}.")
    (user.groups.add if member else user.groups.remove)(group)
    change = f"Put {user} in" if member else f"Took {user} out of"
    audit.log_event(actor, Event.Topic.GRANT, f"{change} the group {group}.")


def group_named(name: str) -> Group:
    name = name.removeprefix("@")
    if not (name.isprintable() and (group := Group.objects.filter(name=name).first())):
        raise Refusal(f"There is no group {name!r}. See `group list`, or add it with `group add`.")
    return group
