"""A replica with no model: it says "0 1 2 ...", a token at a time, and misbehaves when told to.

With --port it is a server that runs elsewhere, and prints its port. Without, it starts as the engine does.
"""

import argparse
import asyncio
import json
import os
import socket
import sys

from aiohttp import web

behaviour = {
    "models": ["paced"],
    "token_s": 0,
    # Requests stop before this token, until it is None again.
    "hang_at": None,
    "die_at": None,
    "end_early_at": None,
    # What generation answers, with `error` as its body, while the list of models stays healthy.
    "status": 200,
    "error": "",
    "models_status": 200,
}
seen = {"running": 0, "peak": 0, "requests": 0, "headers": {}, "body": {}, "neighbours": 0}
told = asyncio.Condition()


async def tell(request):
    behaviour.update(await request.json())
    async with told:
        told.notify_all()
    return web.json_response(seen)


async def models(request):
    cards = [{"id": name, "object": "model", "device": "paced"} for name in behaviour["models"]]
    return web.json_response({"object": "list", "data": cards}, status=behaviour["models_status"])


async def neighbours(request):
    seen["neighbours"] = int(request.match_info["count"])
    return web.Response(status=204)


async def tokens(count):
    for index in range(count):
        async with told:
            await told.wait_for(lambda index=index: behaviour["hang_at"] != index)
        if behaviour["die_at"] == index:
            os._exit(1)
        if behaviour["end_early_at"] == index:
            return
        await asyncio.sleep(behaviour["token_s"])
        yield f"{index} ", "length" if index == count - 1 else None


async def generate(request):
    body = await request.json()
    seen.update(
        headers={name.lower(): value for name, value in request.headers.items()},
        body=body,
        requests=seen["requests"] + 1,
    )
    if behaviour["status"] != 200:
        return web.Response(status=behaviour["status"], text=behaviour["error"])
    if body["model"] not in behaviour["models"]:
        return web.json_response({"error": {"message": "No such model."}}, status=404)
    seen["running"] += 1
    seen["peak"] = max(seen["peak"], seen["running"])
    try:
        return await answer(request, body)
    finally:
        seen["running"] -= 1


async def answer(request, body):
    def payload(text, finish_reason):
        message = {"role": "assistant", "content": text}
        content = (
            {"delta" if body.get("stream") else "message": message} if "messages" in body else {"text": text}
        )
        return {
            "id": "1",
            "model": body["model"],
            "choices": [{"index": 0, "finish_reason": finish_reason, **content}],
        }

    pieces = tokens(body.get("max_tokens", 3))
    if not body.get("stream"):
        return web.json_response(payload("".join([text async for text, _ in pieces]), "length"))
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    async for text, finish_reason in pieces:
        await response.write(f"data: {json.dumps(payload(text, finish_reason))}\n\n".encode())
        if finish_reason:
            await response.write(b"data: [DONE]\n\n")
    return response


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int)
    parser.add_argument("--behaviour", type=json.loads, default={})
    options = parser.parse_args()
    behaviour.update(options.behaviour)
    if options.port is None:
        launch = json.load(sys.stdin)
        if launch["model"]["location"].endswith("broken"):
            sys.exit("The weights are broken.")
        listener = socket.socket(fileno=launch["socket_fd"])
    else:
        listener = socket.create_server(("127.0.0.1", options.port))
        print(listener.getsockname()[1], flush=True)
    app = web.Application(client_max_size=2**27)
    app.router.add_post("/tell", tell)
    app.router.add_get("/v1/models", models)
    app.router.add_put("/v1/neighbours/{count}", neighbours)
    app.router.add_post("/v1/chat/completions", generate)
    app.router.add_post("/v1/completions", generate)
    web.run_app(app, sock=listener, print=None, handler_cancellation=True, shutdown_timeout=0.1)


if __name__ == "__main__":
    main()
