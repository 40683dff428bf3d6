"""An asyncio web service on loopback, in front of the models of a running daemon.

Start as many as you like: they share the daemon's one copy of each model, and its batches.

    pip install aiohttp
    infer-ctl model load model.onnx --name m --if-absent
    python examples/web.py 8080
    curl 127.0.0.1:8080/models/m --json '{"x": [[-1, 0, 1, 2]]}'
"""

import asyncio
import signal
import sys

import numpy as np
from aiohttp import web

import inferd
import inferd.aio

CLIENT = web.AppKey("client", inferd.aio.Client)
STATUSES = {
    "INVALID_ARGUMENT": 400,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 429,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}


async def infer(request: web.Request) -> web.Response:
    try:
        inputs = await request.json()
    except ValueError as error:
        return web.json_response({"error": f"the body is not JSON: {error}"}, status=400)
    try:
        # Lists take the types that the model declares. While this waits, other requests go on.
        outputs = await request.app[CLIENT].infer(request.match_info["name"], inputs, timeout=10)
    except inferd.Error as error:
        return web.json_response({"error": str(error)}, status=STATUSES.get(error.code, 500))
    return web.json_response({name: np.asarray(each).tolist() for name, each in outputs.items()})


async def serve(port: int) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with inferd.aio.connect() as client:  # One client serves every handler.
        app = web.Application()
        app[CLIENT] = client
        app.router.add_post("/models/{name}", infer)
        runner = web.AppRunner(app, handler_cancellation=True)  # Hanging up cancels the call.
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        print(f"Serving on http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
        await stop.wait()
        await runner.cleanup()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1]) if sys.argv[1:] else 8080))
