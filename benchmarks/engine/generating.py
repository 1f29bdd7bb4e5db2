"""Generation through the router: throughput, scaling to two replicas, the prefix cache, and memory growth."""

import itertools
import random
from collections.abc import Callable
from contextlib import ExitStack
from statistics import median

from benchmarks.engine.options import WEIGHTS, Options
from benchmarks.engine.servers import Body, Endpoint, llama_server, on_cores, send, site, text_of
from benchmarks.engine.trials import alternate, median_ratio, memory_mib
from benchmarks.report import Row, Table, at_least, at_most

CLIENTS = 8
REQUESTS_PER_CLIENT = 3
STREAMED = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0, "ignore_eos": True}
TURN_TOKENS = 48
KV_CACHE = "256MiB"


def clients(options: Options) -> Table:
    with ExitStack() as stack:
        endpoints = {"fleetops": stack.enter_context(site(options.model, options.cores[:1]))}
        for weights in WEIGHTS:
            server = llama_server(options, weights, CLIENTS)
            endpoints[f"llama-server {weights}"] = stack.enter_context(server)
        trials = {name: _mixed_load(each, options.cores[1:]) for name, each in endpoints.items()}
        rates = alternate(trials, options.rounds)
        rows = _rows(endpoints, rates)
    return Table(
        f"{CLIENTS} clients; each server has one core. Medians of {options.rounds} rounds.",
        rows,
        [at_least("over llama-server f16", median_ratio(rates["fleetops"], rates["llama-server f16"]), 1)],
        [f"Over q8_0: {median_ratio(rates['fleetops'], rates['llama-server q8_0']):.2f}."],
    )


def replicas(options: Options) -> Table:
    one, two = options.cores[:1], options.cores
    with site(options.model, one) as single, site(options.model, two, replicas=2) as pair:
        endpoints = {"two replicas on two cores": pair, "one on one": single}
        trials = dict(zip(endpoints, (_mixed_load(pair, two), _mixed_load(single, one)), strict=True))
        rates = alternate(trials, options.rounds)
        rows = _rows(endpoints, rates)
    return Table(
        f"{CLIENTS} clients a replica, on the same cores as the site. Medians of {options.rounds} rounds.",
        rows,
        [at_least("two over one", median_ratio(*rates.values()), 1.7)],
    )


def turns(options: Options) -> Table:
    rng, cached, uncached = random.Random(0), [], []
    with site(options.model, options.cores[:1]) as endpoint:

        def ask(messages: list[Body]) -> tuple[float, str]:
            body = {"messages": messages, "max_tokens": TURN_TOKENS, **STREAMED}
            [reply], _ = send(endpoint, "/chat/completions", [body], 1)
            return reply.first_s * 1000, reply.text

        for number in range(options.rounds):
            messages = [{"role": "system", "content": f"{number} A. Answer at length."}]
            for _ in range(5):
                messages.append({"role": "user", "content": f"Tell a story of: {text_of(TURN_TOKENS, rng)}"})
                first_ms, text = ask(messages)
                messages.append({"role": "assistant", "content": text})
            cached.append(first_ms)
            unseen = {"role": "system", "content": f"{number} B. Answer at length."}
            uncached.append(ask([unseen, *messages[1:-1]])[0])
        peak = memory_mib(endpoint.pids[0])
    return Table(
        f"The fifth turn's time to first token, on one core. Medians of {options.rounds} conversations.",
        [{"cached, ms": median(cached), "uncached, ms": median(uncached), "peak MiB": peak}],
        [at_most("cached over uncached", median_ratio(cached, uncached), 0.333)],
    )


def memory(options: Options) -> Table:
    rng = random.Random(0)
    # More than the prefix cache holds.
    prefixes = [text_of(32, rng) for _ in range(60)]

    def body() -> Body:
        prompt = f"{rng.choice(prefixes)} {text_of(rng.randint(1, 6), rng)}"
        abandoned = {"stream": True, "max_tokens": 500} if rng.random() < 0.1 else {}
        return {"prompt": prompt, "max_tokens": rng.randint(1, 3), **abandoned}

    with site(options.model, options.cores, "--kv-cache", KV_CACHE, "--slots", "32") as endpoint:
        sizes = []
        for _ in range(10):
            send(endpoint, "/completions", [body() for _ in range(options.requests // 10)], 32)
            sizes.append(memory_mib(endpoint.pids[0], "VmRSS"))
        peak = memory_mib(endpoint.pids[0])
    return Table(
        f"{options.requests:,} short requests from 32 clients, a tenth abandoned; --kv-cache {KV_CACHE}.",
        [{"requests": (at + 1) * options.requests // 10, "MiB": size} for at, size in enumerate(sizes)],
        [at_most("the last over the first", sizes[-1] / sizes[0], 1.05)],
        [f"Peak: {peak:.0f} MiB."],
    )


def _mixed_load(endpoint: Endpoint, client_cores: list[int]) -> Callable[[], float]:
    """Every server gets the same lengths in a round, once for each replica, and no prompt twice."""
    rounds = itertools.count()

    def trial() -> float:
        rng, copies = random.Random(next(rounds)), len(endpoint.pids)
        lengths = [
            (round(16 * 32 ** rng.random()), rng.randint(16, 128))
            for _ in range(CLIENTS * REQUESTS_PER_CLIENT)
        ]
        bodies: list[Body] = [
            {"prompt": text_of(read, rng), "max_tokens": written, **STREAMED}
            for read, written in lengths
            for _ in range(copies)
        ]
        with on_cores(client_cores):
            replies, took_s = send(endpoint, "/completions", bodies, CLIENTS * copies)
        written, asked = sum(reply.written for reply in replies), sum(body["max_tokens"] for body in bodies)
        if written != asked:
            raise SystemExit(f"{endpoint.url} generated {written} tokens, but was asked for {asked}.")
        return written / took_s

    return trial


def _rows(endpoints: dict[str, Endpoint], rates: dict[str, list[float]]) -> list[Row]:
    return [
        {
            "server": name,
            "tokens written a second": median(rates[name]),
            "peak MiB": max(map(memory_mib, each.pids)),
        }
        for name, each in endpoints.items()
    ]
