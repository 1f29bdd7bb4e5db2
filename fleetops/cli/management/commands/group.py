"""`fleetops group` manages groups of users."""

from argparse import ArgumentParser
from typing import Any

from django.contrib.auth.models import Group

from fleetops.access.grants import describe_grants, grants_of
from fleetops.access.groups import add_group, group_named, remove_group, set_membership
from fleetops.access.models import User
from fleetops.access.permissions import ADMINISTER, require
from fleetops.access.users import any_user_named
from fleetops.cli import base
from fleetops.fleets.models import Fleet


class Command(base.SiteCommand):
    help = "Add, list or remove groups. Every member gets the scopes that `grant @GROUP` gives."
    example = """
        group add on-call
        group join on-call maria
        group leave on-call maria
        group list
        group remove on-call
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        for action, summary in (("add", "add a group"), ("remove", "remove a group, and its grants")):
            base.add_subcommand(actions, action, summary).add_argument("group", metavar="GROUP")
        for action, summary in (("join", "put a user in a group"), ("leave", "take a user out of a group")):
            change = base.add_subcommand(actions, action, summary)
            change.add_argument("group", metavar="GROUP")
            change.add_argument("user", metavar="USER")
        base.add_json(base.add_subcommand(actions, "list", "list the groups, their members and their grants"))

    def run(self, actor: User, options: dict[str, Any]) -> None:
        require(actor, ADMINISTER)
        if (action := options["action"]) == "list":
            self._list(as_json=options["json"])
        elif action == "add":
            self.stdout.write(f"Added the group {add_group(actor, options['group'])}.")
        elif action == "remove":
            remove_group(actor, group := group_named(options["group"]))
            self.stdout.write(f"Removed the group {group}, and its grants.")
        else:
            group, user = group_named(options["group"]), any_user_named(options["user"])
            set_membership(actor, group, user, member=action == "join")
            self.stdout.write(f"{user} is {'now' if action == 'join' else 'no longer'} in the group {group}.")

    def _list(self, *, as_json: bool) -> None:
        fleet_names = Fleet.objects.names()
        groups = [
            {
                "name": group.name,
                "members": sorted(user.username for user in User.objects.filter(groups=group)),
                "grants": describe_grants(grants_of(group), fleet_names),
            }
            for group in Group.objects.order_by("name")
        ]
        self.write_list("groups", groups, as_json=as_json)
