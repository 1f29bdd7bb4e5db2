"""Infers what a column contains from its name, which may be a Prometheus query."""

import re
from functools import lru_cache

from fleetops.sizing.importers.hints import UNITS_S, Detail, Kind, Moment, TrafficKind
from fleetops.sizing.traffic.trace import Gauge

# The patterns here take more than linear time, and any cell near a file's top may be tried as a name.
LONGEST = 2000
SPELLINGS = (
    "ns nanos nanoseconds, us µs μs micros microseconds, ms msec millis milliseconds, s sec secs second "
)
SPELLINGS += "seconds, m min mins minute minutes, h hr hour hours, d day days"
UNIT_WORDS = {word: UNITS_S[unit.split()[0]] for unit in SPELLINGS.split(",") for word in unit.split()}
# The patterns match a name's `key`. Where several columns match, the earlier pattern wins.
UNIT = f"(?:(?:in)?(?:{'|'.join(word for word in UNIT_WORDS if word not in ('m', 'd'))}))"
TIME = "time|timestamp|ts|at|date|datetime|utc|gmt|local|iso|unix|epoch"
TIME_PREFIX = f"(?:request|req|window|interval|period|bucket|event|log|t|{TIME})?"
MOMENTS = {
    Moment.ARRIVED: "arrival|arrived?|received|launch(?:ed)?|sent|send|submit(?:ted)?",
    Moment.CREATED: "created?|creation",
    Moment.QUEUED: "(?:en)?queued?",
    Moment.STARTED: "start(?:ed)?|begin|began",
    Moment.TIME: "timestamp|datetime|ts|time",
    Moment.PERIOD: "date|t|when|at|epoch|unix|window|bucket|period|offset|elapsed|day|hour|minute|seconds?",
    Moment.SCHEDULED: "(?:first)?scheduled|dequeued|admitted|(?:service|processing|prefill)start(?:ed)?",
    Moment.FIRST_TOKEN: "firsttoken|completionstart",
    Moment.ENDED: "lasttoken|(?:response)?(?:done|end(?:ed)?|finish(?:ed)?|complet(?:ed?|ion)|stop)",
}
REQUESTS = "(?:requests|reqs?|request|queries|calls|hits|arrivals|invocations)"
MEAN, SUM = "avg|mean|average|perrequest", "total|sum"
AMOUNT, TOKENS = f"(?:num|n|(?:{SUM})(?:of)?)?", "(?:tokens?|toks|length|len)(?:count|sum)?"
TOKENS_OF = "(?:llm)?tok(?:en)?s?(?:count)?"
TAKEN = f"(?:(?:time|duration|latency){UNIT}?|{UNIT})"
WHOLE = "e2e|total|req(?:uest)?|resp(?:onse)?|upstreamresponse|llm|model|api|call|wall|roundtrip"
COLUMNS: dict[Kind, str] = {
    TrafficKind.COUNT: f"(?:n[or]?|num(?:model|ber)?|total|sum|count)?(?:of)?{REQUESTS}(?:count|sum)?"
    "|(?:doc)?count(?:ofrecords)?",
    TrafficKind.RATE: f"(?:rate|{REQUESTS})?[rq]ps|{REQUESTS}(?:rate)?(?:per)?(?:s|sec|second)"
    f"|(?:request|req|arrival)rate|ratereqs",
    TrafficKind.PER_MINUTE: f"(?:rate|{REQUESTS})?[rq]pm|{REQUESTS}(?:rate)?(?:per)?(?:m|min|minute)",
    TrafficKind.COUNTER: f"{REQUESTS}(?:total|counter|cumulative)|cumulative(?:{REQUESTS}|count)|counter",
    Gauge.READY: "(?:num)?(?:ready(?:replicas|pods)?|(?:replicas|pods)(?:ready|available)?|replicacount)",
    Gauge.RUNNING: "(?:num)?(?:requests)?(?:running|inflight|concurrency)(?:requests)?",
    Gauge.QUEUED: "(?:num)?(?:requests)?(?:queued|waiting|queue(?:length|depth|size))(?:requests)?",
    Gauge.QUEUE_TIME: f"(?:(?:queue|queueing|queuing|queued|wait|waited|waiting)(?:time|wait|delay|duration)?"
    f"|timeinqueue){UNIT}?",
    Gauge.LATE_SHARE: "lateshare",
    Gauge.SERVICE_TIME: f"(?:service|inference|infer|processing|exec|execution|run|compute|predict){TAKEN}",
    Gauge.LATENCY: f"(?:{WHOLE})?(?:latency|duration|dur|elapsed|took)"
    f"(?:time)?{UNIT}?|(?:{WHOLE}){TAKEN}"
    f"|(?:e2el?|e2erequestlatency|endtoend(?:latency|time)?|timetaken){UNIT}?",
    Gauge.TTFT: f"(?:ttft|(?:timeto)?firsttoken(?:latency|time|delay)?){UNIT}?",
    Gauge.ITL: f"(?:itl|tpot|tbt|intertokenlatency|timeper(?:output)?token|timebetweentokens){UNIT}?",
    Gauge.KV_USE: "(?:gpu)?kv(?:cache)?(?:usage|used?|util|utilization)?(?:pct|percent)",
    Gauge.PROMPT_TOKENS: f"{AMOUNT}(?:prompt|input|context|request(?!len)|prefill|in){TOKENS}"
    f"|{TOKENS_OF}(?:in|input|prompt|evaluated)|(?:num|n)(?:prompt|input)|isl|prompt(?:n|evalcount)",
    Gauge.OUTPUT_TOKENS: f"{AMOUNT}(?:output|completion|gen(?:erated|eration)?|response(?!len)|decode"
    f"|out|candidates){TOKENS}|(?:{TOKENS_OF}|num|n)(?:out(?:put)?|completion|gen(?:erated)?|predicted)"
    "|osl|evalcount|predictedn",
    Gauge.COLD_START: f"coldstart(?:time|duration)?{UNIT}?",
    Detail.CACHED: f"{AMOUNT}(?:prefix|prompt)?cache(?:d|hit|read)(?:prompt|input)?{TOKENS}",
    Detail.CACHE_WRITTEN: "cachecreationinputtokens",
    Detail.PREFILL: f"prefill{TAKEN}",
    Detail.DECODE: f"(?:decode|generation){TAKEN}",
}
METRICS: dict[Kind, str] = {
    TrafficKind.COUNTER: r"\S*(?:requests?(?:_success)?_total|request\w*_count)",
    Gauge.READY: r"\S*(?:replicas_(?:ready|available)|ready_replicas)",
    Gauge.RUNNING: r"\S*(?:requests_running|running_reqs)",
    Gauge.QUEUED: r"\S*(?:requests_waiting|queue_reqs)",
    Gauge.KV_USE: r"\S*(?:kv|gpu)_cache_usage_perc",
}
# The mean of a histogram, as its sum over its count.
MEANS = {
    "queue_time_seconds": Gauge.QUEUE_TIME,
    "inference_time_seconds": Gauge.SERVICE_TIME,
    "request_latency_seconds": Gauge.LATENCY,
    "time_to_first_token_seconds": Gauge.TTFT,
    "(?:inter_token_latency|time_per_output_token)_seconds": Gauge.ITL,
    "prompt_tokens": Gauge.PROMPT_TOKENS,
    "generation_tokens": Gauge.OUTPUT_TOKENS,
}
LABELS = (
    "(?:pod|instance|host|server|node|replica|model|service|job|series|metric|label|region|endpoint"
    "|(?:http)?status|gpu|shard|port|worker|tenant|project)(?:name|id|code|index)?|code|index|unnamed0"
)
PATH = "(?:http|request|req)?(?:path|url|uri|route|endpoint|handler|target)|request(?:line)?"
INFERENCE = (
    r".*[/:.](?:completions?|embed(?:dings?)?|responses|messages|rerank(?:ing)?|score|classify|pooling|chat"
    r"|predict(?:ions)?|(?:stream)?generate(?:_stream|content)?|(?:model)?(?:stream)?infer(?:ence)?|infill"
    r"|invocations|(?:invoke|converse)[-\w]*|transcriptions|translations|speech|generations|moderations)/?"
)
# A label, or a column's name, for the sum of the others.
TOTAL = r"(?:.* totals?|\W*(?:(?:sub)?totals?|all|aggregated|overall|sum|summe|gesamt(?:ergebnis)?))\W*"
# Rates in requests a second that are not part of the traffic.
NOT_TRAFFIC = r"\b(?:errors?|fail\w*|retr(?:y|ies)|timeouts?|peak|max|limit|capacity)\b"
REQUEST_FIELDS = "(?:request|req|trace|user|session)?id|request|path|url|uri|method|user|status(?:code)?"


def fits(text: str, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, text, re.I | re.S))


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def key(name: str) -> str:
    return "".join(words(name))


def unlabelled(name: str) -> str:
    return re.sub(r"\{.*?\}", "", name).strip()


def bare(name: str) -> str:
    """Returns the key of a name without its labels, or what follows it in brackets."""
    return key(re.sub(r" ?[(\[].*|\{.*", "", name))


def unit_s(name: str) -> float | None:
    found = re.search(r"[(\[]([md])[)\]]$", name) or re.search(rf".*\b({UNIT})\b", " ".join(words(name)))
    return found and UNIT_WORDS.get(found[1])


@lru_cache(16384)
def moment_of(name: str) -> Moment | None:
    for spelling in (name, name.rpartition(".")[2]) if len(name) <= LONGEST else ():
        for moment, pattern in MOMENTS.items():
            if re.fullmatch(f"{TIME_PREFIX}(?:{pattern})(?:{TIME}|{UNIT}){{0,5}}", bare(spelling)):
                return moment
    return None


def is_from_prometheus(name: str) -> bool:
    return bool(re.search(r"\{.*\}|(?:rate|increase)\(|^\w+:\w+$", name))


def window_s(name: str) -> float | None:
    """Returns the range of an increase() query, which may differ from the step."""
    found = re.search(r"increase\(.*\[((?:\d{1,9}[smhd])+)[]:]", name.lower())
    return found and sum(int(n) * UNITS_S[unit] for n, unit in re.findall(r"(\d+)(.)", found[1]))


def rate_in(text: str) -> TrafficKind | None:
    """Returns the kind of rate in a name like "llama (req/s)"."""
    found = re.search(
        r"[(\[](?:(?:req(?:uest)?s?|ops|c)/|(?:req|[rqco])p)(?:(s|sec)|m|min)[)\]]?$", text, re.I
    )
    return found and (TrafficKind.RATE if found[1] else TrafficKind.PER_MINUTE)


@lru_cache(16384)
def kind_of(name: str) -> Kind | None:
    if re.search(r"\b(?:quantile|le)=", name):
        return None
    name = unlabelled(name)
    # Of usage.prompt_tokens, the last part; of "latency [ms]" and "requests (count)", either way.
    for spelling in (
        name,
        re.sub(r".*\.(?!count$|request$)", "", name),
        re.sub(r" [(\[]\D*[)\]]$", "", name),
    ):
        plain = re.sub(f"^(?:{MEAN})|(?:{MEAN})(?={UNIT}?$)", "", key(spelling))
        for kind, pattern in COLUMNS.items():
            # In "req/s" and "arrival_s", the last letter is a unit and makes no plural.
            if re.fullmatch(pattern, plain) and (kind is not TrafficKind.COUNT or words(name)[-1] != "s"):
                return kind
        if re.search(r"[(\[].*(?:/|per|%|min|max|thousand|million|\bk\b)", name):
            break
    return kind_of_query(name.lower())


def kind_of_query(query: str) -> Kind | None:
    for metric, gauge in MEANS.items():
        if re.search(f"{metric}_sum.*/.*{metric}_count", query):
            return gauge
    query = re.sub(r"\b(?:by|without) *\(.*?\)|\[.*?\]|\bsum\b|\s", "", query)
    found = re.fullmatch(r"\(*(?:i?(rate|increase)\()?([\w:]+)\)*(\*60)?", query)
    if not found or re.search("error|fail|retr|timeout", found[2]):
        return None
    kind = next((kind for kind, pattern in METRICS.items() if re.fullmatch(pattern, found[2])), None)
    if not (function := (found[1] or "") + (found[3] or "")):
        return kind
    rates = {"increase": TrafficKind.COUNT, "rate": TrafficKind.RATE, "rate*60": TrafficKind.PER_MINUTE}
    return rates.get(function) if kind is TrafficKind.COUNTER else None
