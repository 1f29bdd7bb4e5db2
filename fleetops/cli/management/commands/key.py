from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from typing import Any

from fleetops.access.keys import Limits, create_key, limit_key, revoke_key
from fleetops.access.models import ApiKey, Scope, User
from fleetops.access.permissions import ADMINISTER, reach
from fleetops.access.users import user_named
from fleetops.cli import arguments, base
from fleetops.fleets.models import Fleet
from fleetops.invocation import command_line

LIMIT_WORDS = dict(
    zip(ApiKey.LIMITS, ("requests at a time", "requests a minute", "tokens a minute"), strict=True)
)


class Command(base.SiteCommand):
    help = "Create, limit, list or revoke API keys. A key never has more rights than its owner."
    example = "key create maria --scope infer --fleet demo"

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        create = base.add_action(actions, "create", "print a new key; it is not shown again")
        create.add_argument("user", metavar="USER")
        create.add_argument(
            "--scope", action="append", required=True, choices=Scope.values, help="repeatable"
        )
        arguments.add_fleet_limit(create)
        _add_limits(create)
        change = base.add_action(actions, "set", "change a key's limits")
        change.add_argument("key", metavar="KEY_OR_ID", help="the key, or its id from `key list`")
        _add_limits(change)
        base.add_json(base.add_action(actions, "list", "list the keys that are not revoked"))
        revoke = base.add_action(actions, "revoke", "revoke a key")
        revoke.add_argument("key", metavar="KEY_OR_ID", help="the key, or its id from `key list`")

    def run(self, actor: User, options: dict[str, Any]) -> None:
        actions = {"create": self._create, "set": self._set, "list": self._list, "revoke": self._revoke}
        actions[options["action"]](actor, options)

    def _create(self, actor: User, options: dict[str, Any]) -> None:
        owner, fleet_id = user_named(options["user"]), arguments.limiting_fleet_id(options)
        self.stdout.write(create_key(actor, owner, options["scope"], fleet_id, _limits_in(options)))
        for scope in options["scope"]:
            held = reach(owner, scope)
            if not (fleet_id in held if fleet_id else held):
                where = ["--fleet", options["fleet"]] if fleet_id else []
                remedy = command_line("grant", owner.username, scope, *where)
                self.stderr.write(
                    f"The key is refused until {owner} holds '{scope}'. An admin can run: {remedy}"
                )

    def _set(self, actor: User, options: dict[str, Any]) -> None:
        key = limit_key(actor, options["key"], _limits_in(options))
        limits = [
            f"{limit:,} {words}" for name, words in LIMIT_WORDS.items() if (limit := getattr(key, name))
        ]
        self.stdout.write(f"{key} is limited to {', '.join(limits)}." if limits else f"{key} has no limits.")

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
                **{name: getattr(key, name) for name in ApiKey.LIMITS},
            }
            for key in visible.filter(revoked_at=None).select_related("user").order_by("created_at")
        ]
        self.write_list("keys", keys, as_json=options["json"])

    def _revoke(self, actor: User, options: dict[str, Any]) -> None:
        key = revoke_key(actor, options["key"])
        self.stdout.write(f"Revoked {key}, a key of {key.user}.")


def _add_limits(parser: ArgumentParser) -> None:
    for name, words in LIMIT_WORDS.items():
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=_limit, default=SUPPRESS, metavar="N", help=f"{words}, or none")


def _limit(text: str) -> int | None:
    try:
        return None if text.lower() == "none" else int(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is neither a whole number nor `none`") from None


def _limits_in(options: dict[str, Any]) -> Limits:
    return {name: options[name] for name in ApiKey.LIMITS if name in options}
