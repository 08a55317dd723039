"""The simulator's collective: every step waits for every rank, over Unix sockets."""

import os
import socket
import threading
import time

from onward._protocol.engine_messages import LOST_PEER_EXIT, Launch

_STEP, _HANG = b".", b"h"
_SOCKET_NAME = "ranks"  # relative, because a socket's whole path must fit in 108 bytes


class Leader:
    def __init__(self, launch: Launch) -> None:
        os.chdir(launch.scratch)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(_SOCKET_NAME)
            listener.listen(launch.ranks)
            peers = [listener.accept()[0] for _ in range(launch.ranks - 1)]
        self._peers = peers

    def step(self, *, hang: bool) -> None:
        if hang and not self._peers:
            deadlock()
        all_reduce(self._peers, _HANG if hang else _STEP)


def follow(launch: Launch) -> None:
    os.chdir(launch.scratch)
    with socket.socket(socket.AF_UNIX) as leader:
        while leader.connect_ex(_SOCKET_NAME):  # the supervisor's start-up watchdog bounds this
            time.sleep(0.01)
        order = all_reduce([leader], b"")
        while not (order == _HANG and launch.rank == launch.ranks - 1):
            order = all_reduce([leader], _STEP)
        deadlock()


def all_reduce(peers: list[socket.socket], word: bytes) -> bytes:
    heard = b""
    try:
        for peer in peers:
            peer.sendall(word)
        for peer in peers:
            if not (heard := peer.recv(1)):
                raise ConnectionResetError
    except ConnectionError:
        raise SystemExit(LOST_PEER_EXIT) from None
    return heard


def deadlock() -> None:
    never_released = threading.Lock()
    never_released.acquire()
    never_released.acquire()
