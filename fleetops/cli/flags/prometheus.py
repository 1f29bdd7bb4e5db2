"""The flags of `fleet add` and `fleet set` that configure an observed fleet's Prometheus."""

from argparse import ArgumentParser
from dataclasses import dataclass, fields
from typing import Any

from fleetops.cli.flags import common
from fleetops.errors import Refusal
from fleetops.fleets.models import Fleet
from fleetops.sizing.models import Prometheus
from fleetops.sizing.prometheus import connection, token_file
from fleetops.sizing.prometheus.connection import CYCLES_BACKFILLED, PrometheusSettings, check_connection
from fleetops.sizing.prometheus.intervals import KINDS


@dataclass(frozen=True)
class PrometheusFlags:
    """The requested settings, tested but not yet saved. `source` is None to stop polling."""

    source: Prometheus | None
    sentences: list[str]
    replicas: int = 0

    def save(self, fleet: Fleet) -> str:
        if self.source:
            connection.connect(fleet, self.source)
        else:
            connection.disconnect(fleet)
        return "\n".join(self.sentences)


def add_prometheus(parser: ArgumentParser, *, new: bool) -> None:
    group = parser.add_argument_group("the Prometheus of an --observed fleet; never published")
    group.add_argument(
        "--prometheus", dest="url", metavar="URL", help="poll this server for the engines' metrics"
    )
    group.add_argument("--selector", metavar="""'namespace="llm"'""", help="labels of the fleet's engines")
    group.add_argument(
        "--query",
        dest="queries",
        metavar="[KIND=]EXPR",
        action="append",
        default=[],
        help=f"PromQL for requests a second, or for {', '.join(KINDS[1:])}; repeatable; KIND= removes one",
    )
    group.add_argument(
        "--backfill",
        type=common.duration,
        metavar="7d",
        help=f"read from this long ago (default for a new server: {CYCLES_BACKFILLED} whole cycles)",
    )
    login = group.add_mutually_exclusive_group()
    login.add_argument(
        "--prometheus-token-file",
        dest="token",
        type=_token_and_path,
        metavar="FILE",
        help="a bearer token, read again at each poll; each of these three files may be - for standard input",
    )
    for within, kind, name, meaning in (
        (login, "basic", "basic", "USER:PASSWORD"),
        (group, "header", "header_lines", "one header a line, like X-Scope-OrgID: team"),
    ):
        within.add_argument(
            f"--prometheus-{kind}-file", dest=name, type=common.text_file, metavar="FILE", help=meaning
        )
    parser.set_defaults(no_credentials=False, no_prometheus=False)
    if not new:
        group.add_argument(
            "--no-prometheus-credentials", dest="no_credentials", action="store_true", help="delete them"
        )
        group.add_argument("--no-prometheus", action="store_true", help="stop polling, and keep the data")


def _token_and_path(name: str) -> tuple[str, str]:
    return common.text_file(name), token_file.lasting_path(name)


def connection_from(options: dict[str, Any], fleet: Fleet) -> PrometheusFlags | None:
    """Tests the requested settings for the fleet as it will be. Returns None if none is requested."""
    token, path = options["token"] or (None, "")
    options = options | {"token": token, "token_path": path}
    requested = PrometheusSettings(**{each.name: options[each.name] for each in fields(PrometheusSettings)})
    any_given, before = requested != PrometheusSettings(queries=[]), connection.source_of(fleet)
    if options["no_prometheus"]:
        if any_given or not before:
            raise Refusal("--no-prometheus needs a fleet that is polled, and no other Prometheus flag.")
        return PrometheusFlags(None, [f"{fleet} is no longer polled. The data already read is kept."])
    if not any_given:
        return None
    source = connection.build_source(fleet, requested)
    sentences = []
    if before and before.headers.keys() - source.headers.keys() and not requested.no_credentials:
        sentences.append("The credentials were for the old address, and are forgotten.")
    if path:
        sentences.append(f"The token is read again from {path} at each poll, by `up` or `control`.")
    findings, replicas = check_connection(source)
    sentences += findings
    sentences.append(f"While `up` runs, it is read from {source.polled_until:%d %b %H:%M} UTC onward.")
    if before and not requested.backfill:
        sentences.append("--backfill 7d reads earlier days again.")
    return PrometheusFlags(source, sentences, replicas)
