"""Serves a table over HTTP from several workers. Needs `pip install starlette uvicorn`.

Start one with PORT=8000 and another with PORT=8001, and ask either: `curl -L 127.0.0.1:8000/orders/ada`
"""

import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import quote

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import Route

from checkpoint_stores import FilePartitionManager
from eventproc.streams import Serdes, StateUnavailableError, StreamsApp, StreamsBuilder

LOG = sys.argv[1] if len(sys.argv) > 1 else "local://data/log"
HOST, PORT = "127.0.0.1", int(os.environ.get("PORT", "8000"))

builder = StreamsBuilder()
orders = builder.stream("orders", value_serde=Serdes.json)
orders.group_by(lambda key, order: order["customer"], key_serde=Serdes.text).count(name="orders")
worker = StreamsApp(builder.build(), LOG, "table-service", advertised_address=f"http://{HOST}:{PORT}")


@asynccontextmanager
async def lifespan(app: Starlette) -> AsyncIterator[None]:
    async with worker.running(FilePartitionManager("data/checkpoints")):
        yield


def orders_of(request: Request) -> Response:
    customer = request.path_params["customer"]
    try:
        count = worker.store("orders").get(customer)
    except StateUnavailableError as error:
        # Redirect only once: while a partition moves, two workers can each name the other.
        if error.address and "redirected" not in request.query_params:
            return RedirectResponse(f"{error.address}/orders/{quote(customer, safe='')}?redirected=1")
        return JSONResponse({"error": "try again"}, 503, {"Retry-After": "1"})
    return JSONResponse({"customer": customer, "orders": count or 0})


app = Starlette(routes=[Route("/orders/{customer:path}", orders_of)], lifespan=lifespan)
uvicorn.run(app, host=HOST, port=PORT)
