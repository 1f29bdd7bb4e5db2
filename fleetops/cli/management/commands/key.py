"""`fleetops key` manages API keys."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from typing import Any

from fleetops.access.keys import Limits, create_key, limit_key, resume_key, revoke_key, throttle_key
from fleetops.access.models import ApiKey, Scope, User
from fleetops.access.permissions import ADMINISTER, permitted_fleets
from fleetops.access.users import user_named
from fleetops.cli import base
from fleetops.cli.flags import common
from fleetops.fleets.lifecycle import fleet_named
from fleetops.fleets.models import Fleet
from fleetops.terminal import command_line
from fleetops.times import rfc3339_or_none


class Command(base.SiteCommand):
    help = "Create, limit, pause, list or revoke API keys. A key never has more rights than its owner."
    example = """
        key create maria --scope infer --fleet chat --expires 90d
        key list
        key set fo_3f9a1c07b2 --requests-per-minute 600
        key throttle fo_3f9a1c07b2 --requests-per-minute 60 --fleet chat --for 30m
        key pause fo_3f9a1c07b2 --fleet chat --for 30m
        key resume fo_3f9a1c07b2 --fleet chat
        key revoke fo_3f9a1c07b2
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        create = base.add_subcommand(actions, "create", "create a key and print it, only this once")
        create.add_argument("user", metavar="USER")
        create.add_argument(
            "--scope", action="append", required=True, choices=Scope.values, help="repeatable"
        )
        common.add_fleet_limit(create)
        common.add_expiry(create)
        create.add_argument("--label", default="", help="a note on what the key is for")
        _add_limits(create)
        _add_limits(_add_key_action(actions, "set", "change a key's limits"))
        base.add_json(base.add_subcommand(actions, "list", "list the keys that are not revoked"))
        _add_key_action(actions, "revoke", "revoke a key")
        throttle = _add_key_action(actions, "throttle", "temporarily rate-limit a key on one fleet")
        throttle.add_argument("--requests-per-minute", type=int, required=True, metavar="N")
        pause = _add_key_action(actions, "pause", "temporarily block a key on one fleet")
        for each in (throttle, pause):
            each.add_argument("--for", type=common.duration, required=True, metavar="30m")
        for each in (throttle, pause, _add_key_action(actions, "resume", "end a throttle or a pause")):
            each.add_argument("--fleet", required=True, metavar="F")

    def run(self, actor: User, options: dict[str, Any]) -> None:
        getattr(self, f"_{options['action']}")(actor, options)

    def _create(self, actor: User, options: dict[str, Any]) -> None:
        owner, fleet_id = user_named(options["user"]), common.limiting_fleet_id(options)
        scopes, limits, expiry = options["scope"], _limits_in(options), common.expiry_from(options)
        key = create_key(actor, owner, scopes, fleet_id, limits, label=options["label"], expires_at=expiry)
        self.stdout.write(key)
        for scope in scopes:
            granted = permitted_fleets(owner, scope)
            if not (fleet_id in granted if fleet_id else granted):
                where = ["--fleet", options["fleet"]] if fleet_id else []
                remedy = command_line("grant", owner.username, scope, *where)
                self.stderr.write(f"The key is refused until {owner} has '{scope}'. To grant it: {remedy}")

    def _set(self, actor: User, options: dict[str, Any]) -> None:
        key = limit_key(actor, options["key"], _limits_in(options))
        limits = key.limits_in_words
        self.stdout.write(f"{key} is limited to {limits}." if limits else f"{key} has no limits.")

    def _list(self, actor: User, options: dict[str, Any]) -> None:
        visible = ApiKey.objects.all() if permitted_fleets(actor, ADMINISTER) else actor.keys.all()
        fleet_names = Fleet.objects.names()
        keys = [
            {
                "id": key.id,
                "user": key.user.username,
                "scopes": key.scopes,
                "fleet": fleet_names.get(key.fleet_id),
                "created": rfc3339_or_none(key.created_at),
                "expires": rfc3339_or_none(key.expires_at),
                "last_used": rfc3339_or_none(key.last_used_at),
                "label": key.label,
                **{name: getattr(key, name) for name in ApiKey.LIMITS},
            }
            for key in visible.filter(revoked_at=None).select_related("user").order_by("created_at")
        ]
        self.write_list("keys", keys, as_json=options["json"])

    def _revoke(self, actor: User, options: dict[str, Any]) -> None:
        key = revoke_key(actor, options["key"])
        self.stdout.write(f"Revoked {key}, a key of {key.user}.")

    def _throttle(self, actor: User, options: dict[str, Any]) -> None:
        fleet, rate = fleet_named(options["fleet"]), options.get("requests_per_minute")
        throttle = throttle_key(actor, options["key"], fleet.id, options["for"], rate)
        self.stdout.write(f"On {fleet}, {throttle.key} is {throttle}.")

    _pause = _throttle

    def _resume(self, actor: User, options: dict[str, Any]) -> None:
        key = resume_key(actor, options["key"], fleet_named(options["fleet"]).id)
        self.stdout.write(f"On {options['fleet']}, {key} is no longer throttled or paused.")


def _add_key_action(actions: Any, name: str, summary: str) -> ArgumentParser:
    parser = base.add_subcommand(actions, name, summary)
    parser.add_argument("key", metavar="KEY_OR_ID", help="the key, or its id from `key list`")
    return parser


def _add_limits(parser: ArgumentParser) -> None:
    for name, words in ApiKey.LIMITS.items():
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=_limit, default=SUPPRESS, metavar="N", help=f"{words}, or none")


def _limit(text: str) -> int | None:
    try:
        return None if text.lower() == "none" else int(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is neither a whole number nor `none`") from None


def _limits_in(options: dict[str, Any]) -> Limits:
    return {name: options[name] for name in ApiKey.LIMITS if name in options}
