"""Runs the service until a signal. The engine keeps the main thread, and with it torch's threads and its GPU."""

import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

import uvicorn

from ...sparse_ops import BadInput
from .app import Service

LINGER = 10  # seconds, after the last answer of a shutdown, for clients that are slow to read


def bind(host: str, port: int) -> socket.socket:
    """It does not listen yet, so until the model has loaded a load balancer finds nobody there."""
    if not 0 <= port < 2**16:
        raise BadInput(f"the port is {port}; it must be from 0 to 65535")
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        (bound := socket.socket(family, kind, protocol)).setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        raise BadInput(f"cannot listen on '{host}', port {port}: {error}") from error
    return bound


def serve(service: Service, bound: socket.socket, ready: Callable[[], None]) -> None:
    """The first SIGTERM or SIGINT lets every accepted request finish. A second SIGINT does not wait."""
    options: dict[str, Any] = {"lifespan": "off", "ws": "none", "proxy_headers": False, "server_header": False}
    server = uvicorn.Server(uvicorn.Config(service, log_level="warning", access_log=False, **options))
    thread = threading.Thread(target=server.run, args=([bound],), daemon=True)

    def stop(number: int, _: Any) -> None:
        server.force_exit = server.should_exit and number == signal.SIGINT
        server.should_exit = True

    earlier = {number: signal.signal(number, stop) for number in (signal.SIGTERM, signal.SIGINT)}
    scheduler, needed = service.engine.scheduler, time.monotonic()
    try:
        bound.listen()
        thread.start()
        ready()
        while thread.is_alive() and not server.force_exit and time.monotonic() < needed + LINGER:
            if was_busy := scheduler.is_busy:
                scheduler.step()
            elif service.has_work.wait(0.1):
                service.has_work.clear()
            if was_busy or not server.should_exit:
                needed = time.monotonic()
    finally:
        server.should_exit = True
        scheduler.close_all(InterruptedError())
        thread.join(1)
        for number, handler in earlier.items():
            signal.signal(number, handler)
