"""Moves large values between a socket and their final place in memory, with no copy between.

These threads share an interpreter with vLLM's scheduler, and after each system call may wait
milliseconds to get it back. So a whole batch goes in one blocking call that scatters or gathers.
"""

import socket
import ssl
import struct
import time
from collections.abc import Callable, Sequence

Buffer = bytes | bytearray | memoryview

_MAX_BUFFERS = 1024  # IOV_MAX


def frame(values: Sequence[Buffer]) -> list[Buffer]:
    """A RESP array, which is how both a command and a reply to MGET look.

    The items at odd positions of the result are `values` themselves.
    """
    pieces: list[Buffer] = []
    before = b"*%d\r\n" % len(values)
    for value in values:
        pieces += (b"%b$%d\r\n" % (before, len(value)), value)
        before = b"\r\n"
    return [*pieces, before]


def send(sock: socket.socket, buffers: Sequence[Buffer], deadline: float) -> None:
    if isinstance(sock, ssl.SSLSocket):
        _move(lambda views: sock.send(views[0]), buffers, deadline)
    else:
        _move_blocking(sock, sock.sendmsg, buffers, deadline)


def receive(sock: socket.socket, buffers: Sequence[Buffer], deadline: float) -> None:
    """Fill `buffers`. A reply that is too short ends in the socket's timeout."""
    if isinstance(sock, ssl.SSLSocket):
        for buffer in buffers:
            _move(lambda views: sock.recv_into(views[0]), [buffer], deadline)
    else:
        _move_blocking(
            sock,
            lambda views: sock.recvmsg_into(views, 0, socket.MSG_WAITALL)[0],
            buffers,
            deadline,
        )


def _move_blocking(
    sock: socket.socket,
    call: Callable[[list[memoryview]], int],
    buffers: Sequence[Buffer],
    deadline: float,
) -> None:
    # Python's own timeout makes the socket non-blocking, so the kernel's takes its place.
    timeout = sock.gettimeout()
    assert timeout is not None
    timeval = struct.pack("ll", int(timeout), int(timeout % 1 * 1e6))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)
    sock.settimeout(None)
    try:
        _move(call, buffers, deadline)
    except BlockingIOError:
        raise TimeoutError(f"the store was silent for {timeout:g} s") from None
    finally:
        sock.settimeout(timeout)


def _move(
    call: Callable[[list[memoryview]], int], buffers: Sequence[Buffer], deadline: float
) -> None:
    views = [memoryview(buffer) for buffer in buffers]
    done = 0
    while done < len(views):
        if time.monotonic() > deadline:
            raise TimeoutError("a transfer took longer than transfer_seconds")
        moved = call(views[done : done + _MAX_BUFFERS])
        if not moved:
            raise ConnectionError("the store closed the connection")
        while done < len(views) and moved >= len(views[done]):
            moved -= len(views[done])
            done += 1
        if moved:
            views[done] = views[done][moved:]
