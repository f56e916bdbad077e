"""What the apps share. Each is served in an environment that has only its own extra."""

import asyncio
import json
import os

DSN = os.environ["AGENSGRAPH_DSN"]
GRAPH = os.environ["GRAPH"] or None
QUERY = "SELECT current_database()"


def asgi(answer):
    """An app with no framework, which responds with what `answer` returns."""

    async def app(scope, receive, send):
        if scope["type"] == "http":
            body = json.dumps(await asyncio.to_thread(answer)).encode()
            await send({"type": "http.response.start", "status": 200, "headers": []})
            await send({"type": "http.response.body", "body": body})

    return app
