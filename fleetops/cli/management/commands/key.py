from argparse import ArgumentParser
from typing import Any

from fleetops.access.keys import create_key, revoke_key
from fleetops.access.models import ApiKey, Scope, User
from fleetops.access.permissions import ADMINISTER, reach
from fleetops.access.users import user_named
from fleetops.cli import arguments, base
from fleetops.fleets.models import Fleet
from fleetops.invocation import command_line


class Command(base.SiteCommand):
    help = "Create, list or revoke API keys. A key never has more rights than its owner."
    example = "key create maria --scope infer --fleet demo"

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        create = base.add_action(actions, "create", "print a new key; it is not shown again")
        create.add_argument("user", metavar="USER")
        create.add_argument(
            "--scope", action="append", required=True, choices=Scope.values, help="repeatable"
        )
        arguments.add_fleet_limit(create)
        base.add_json(base.add_action(actions, "list", "list the keys that are not revoked"))
        revoke = base.add_action(actions, "revoke", "revoke a key")
        revoke.add_argument("key", metavar="KEY_OR_ID", help="the key, or its id from `key list`")

    def run(self, actor: User, options: dict[str, Any]) -> None:
        {"create": self._create, "list": self._list, "revoke": self._revoke}[options["action"]](
            actor, options
        )

    def _create(self, actor: User, options: dict[str, Any]) -> None:
        owner, fleet_id = user_named(options["user"]), arguments.limiting_fleet_id(options)
        self.stdout.write(create_key(actor, owner, options["scope"], fleet_id))
        for scope in options["scope"]:
            held = reach(owner, scope)
            if not (fleet_id in held if fleet_id else held):
                where = ["--fleet", options["fleet"]] if fleet_id else []
                remedy = command_line("grant", owner.username, scope, *where)
                self.stderr.write(
                    f"The key is refused until {owner} holds '{scope}'. An admin can run: {remedy}"
                )

    def _list(self, actor: User, options: dict[str, Any]) -> None:
        visible = ApiKey.objects.all() if reach(actor, ADMINISTER) else actor.keys.all()
        fleet_names = dict(Fleet.objects.values_list("id", "name"))
        keys = [
            {
                "id": key.id,
                "user": key.user.username,
                "scopes": key.scopes,
                "fleet": fleet_names.get(key.fleet_id),
                "created": f"{key.created_at:%Y-%m-%dT%H:%M:%SZ}",
            }
            for key in visible.filter(revoked_at=None).select_related("user").order_by("created_at")
        ]
        self.write_list("keys", keys, as_json=options["json"])

    def _revoke(self, actor: User, options: dict[str, Any]) -> None:
        key = revoke_key(actor, options["key"])
        self.stdout.write(f"Revoked {key}, a key of {key.user}.")
