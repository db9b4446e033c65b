"""What islands know of each other. Each posts a few JSON fields, and island 0 passes every change on to the rest.

Background threads keep the board current, so an island learns that another has died or hung without waiting for it.
"""

import json
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, TypeVar

from common.console import Stop, UserError, reason, warn

PROTOCOL = "trainsheet islands 1"
MAX_LINE_BYTES = 1 << 22
T = TypeVar("T")


class Lost(Stop):
    """Another island died, hung, failed or never came."""

    status = 4
    label = "island lost"


def _line(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def _read(stream: IO[bytes]) -> dict[str, Any]:
    if not (line := stream.readline(MAX_LINE_BYTES)).endswith(b"\n"):
        raise ConnectionError
    if not isinstance(value := json.loads(line), dict):
        raise ValueError("not a JSON object")
    return value


class Board:
    """An island shows that it is alive by calling `pulse` or `wait`. Until it posts `started` it may go `join_timeout`
    seconds without, and after that `timeout`. A `fault` that it posts ends the others' waits. Once it has posted
    `done`, it may leave."""

    def __init__(self, host: str, port: int, rank: int, size: int, timeout: float, join_timeout: float) -> None:
        self.host, self.port, self.rank, self.size = host, port, rank, size
        self.timeout, self.join_timeout, self._beat = timeout, join_timeout, min(1.0, timeout / 8)
        self.address = host  # this island's own, on the route to the others
        self.entries: list[dict[str, Any]] = [{} for _ in range(size)]
        self.mine = self.entries[rank]
        self._pulsed = [time.monotonic()] * size
        self._longest_pause = 0.0  # of our own; the others validate and save when we do, and may take as long
        self._changed = threading.Condition()
        self._closed = False
        self._refusal: str | None = None
        self._obstacle = ""  # why island 0 cannot be reached
        self._peers: dict[int, threading.Thread] = {}
        if size > 1:
            self._door = threading.Thread(target=self._dial if rank else self._listen(), daemon=True)
            self._door.start()

    def post(self, **fields: Any) -> None:
        with self._changed:
            if any(self.mine.get(name, ...) != value for name, value in fields.items()):
                self.mine.update(fields)
                self._changed.notify_all()

    def pulse(self) -> None:
        """It goes out with the next heartbeat."""
        with self._changed:
            now = time.monotonic()
            if "started" in self.mine:
                self._longest_pause = max(self._longest_pause, now - self._pulsed[self.rank])
            self._pulsed[self.rank], self.mine["pulse"] = now, self.mine.get("pulse", 0) + 1

    def everyones(self, name: str) -> list[Any] | None:
        """A field of every island, once all have posted it."""
        return [entry[name] for entry in self.entries] if all(name in entry for entry in self.entries) else None

    def check(self) -> None:
        """Raise `Lost` if an island is."""
        with self._changed:
            if self._refusal:
                raise UserError(self._refusal)
            others = [(k, entry) for k, entry in enumerate(self.entries) if k != self.rank]
            for _, entry in others:
                if "fault" in entry:
                    raise Lost(entry["fault"])
            for k, entry in others:
                still = time.monotonic() - self._pulsed[k]
                allowed = self.timeout + self._longest_pause + 3 * self._beat  # so a silent link is noticed first
                if "started" in entry and "done" not in entry and still > allowed:
                    raise Lost(f"island {k} hangs: it has made no progress for {self.timeout:g} s (--island_timeout)")
                if "started" not in entry and still > self.join_timeout:
                    state = "got ready" if entry else f"joined at {self.host} port {self.port}"
                    why = "" if entry else self._obstacle
                    raise Lost(f"island {k} has not {state} within {self.join_timeout:g} s (--join_timeout){why}")

    def wait(self, probe: Callable[[], T | None], seconds: float) -> T | None:
        """`probe`'s first result that is not None; or None after `seconds`, or `Lost`."""
        deadline = time.monotonic() + seconds
        with self._changed:
            self.pulse()
            while (result := probe()) is None:
                self.check()
                if (left := deadline - time.monotonic()) <= 0:
                    break
                self._changed.wait(left)
        return result

    def until(self, probe: Callable[[], T | None]) -> T:
        while (result := self.wait(probe, 0.25)) is None:
            pass
        return result

    def exchange(self, name: str, value: Any) -> list[Any]:
        """Every island's value. A name serves once."""
        self.post(**{name: value})
        return self.until(lambda: self.everyones(name))

    def close(self) -> None:
        """Give the last posts a moment to arrive, and hang up."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        deadline = time.monotonic() + 3
        for thread in [self._door, *self._peers.values()] if self.size > 1 else []:
            thread.join(max(0, deadline - time.monotonic()))

    def _listen(self) -> Callable[[], None]:
        try:
            family, *_, address = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)[0]
            server = socket.create_server(address, family=family, backlog=self.size + 16)
        except OSError as error:
            raise UserError(
                f"island 0 cannot listen at {self.host} port {self.port}: {reason(error).split(' (while')[0]}; "
                "--master_ip must be an address of the one machine with --node_rank 0, and --gloo_port free there"
            ) from error
        self.address = server.getsockname()[0]
        if self.address.startswith("127.") and self.host not in (self.address, "localhost"):
            warn(f"--master_ip {self.host} is {self.address} here, which no other machine can reach; give the address")
        server.settimeout(0.1)

        def admit() -> None:
            with server:  # closed once all are in, so that a restarted island waits for the next launch of this one
                while not self._closed and len(self._peers) < self.size - 1:
                    with suppress(OSError):
                        threading.Thread(target=self._greet, args=server.accept()[:1], daemon=True).start()

        return admit

    def _greet(self, link: socket.socket) -> None:
        """Island 0's end. Whatever does not introduce itself as an island is dropped."""
        with link, link.makefile("rb") as stream, suppress(OSError, ValueError, KeyError):
            link.settimeout(self.timeout)
            hello = _read(stream)
            protocol, k, size = hello["protocol"], hello["rank"], hello["size"]
            with self._changed:
                if protocol != PROTOCOL:
                    refusal = f"island {k} runs another release of Trainsheet than island 0; use one"
                elif size != self.size:
                    refusal = f"--num_nodes is {self.size} on island 0 but {size} on island {k}; make them the same"
                elif k in self._peers:
                    refusal = f"two islands have --node_rank {k}; give each its own"
                else:
                    refusal, self._peers[k] = None, threading.current_thread()
                link.sendall(_line({"refusal": refusal}))
            if not refusal:
                self._converse(k, link, stream)
            elif len(self._peers) < self.size - 1:  # a latecomer must not end a run that has all its islands
                self._refusal = refusal

    def _dial(self) -> None:
        """The other islands' end. Island 0 may start later."""
        began, warned = time.monotonic(), False
        while not self._closed:
            try:
                link = socket.create_connection((self.host, self.port), min(self.timeout, 10))
            except (OSError, UnicodeError) as error:
                self._obstacle = f": {reason(error)}"
                if not warned and (not isinstance(error, ConnectionError) or time.monotonic() > began + 60):
                    warn(f"cannot reach --master_ip {self.host} port {self.port}{self._obstacle}; still trying")
                    warned = True
                time.sleep(0.2)
                continue
            with suppress(OSError, ValueError, KeyError), link, link.makefile("rb") as stream:
                link.settimeout(self.timeout)
                link.sendall(_line({"protocol": PROTOCOL, "rank": self.rank, "size": self.size}))
                self._obstacle = ""
                self._refusal, self.address = _read(stream)["refusal"], link.getsockname()[0]
                if not self._refusal:
                    self._converse(0, link, stream)
                return
            time.sleep(0.2)

    def _converse(self, peer: int, link: socket.socket, stream: IO[bytes]) -> None:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=self._send, args=(peer, link), daemon=True).start()
        try:
            while True:
                news = _read(stream)
                with self._changed:
                    for k, fields in news.items():
                        self.entries[int(k)].update(fields)
                        self._pulsed[int(k)] = time.monotonic() if "pulse" in fields else self._pulsed[int(k)]
                    self._changed.notify_all()
        except TimeoutError:
            fault = f"nothing has come from it for {self.timeout:g} s (--island_timeout): it is frozen, off or cut off"
        except (OSError, ValueError):
            fault = "its connection closed: it was killed or it crashed"
        with self._changed:
            if "done" not in self.entries[peer] or peer == 0:
                self.entries[peer].setdefault("fault", f"island {peer} is gone, as {fault}")
            self._changed.notify_all()

    def _send(self, peer: int, link: socket.socket) -> None:
        """Send each field when it changes, and a line now and then as a heartbeat."""
        sent: dict[int, dict[str, Any]] = {
            k: {} for k in range(self.size) if (k == self.rank if self.rank else k != peer)
        }

        def news() -> dict[int, dict[str, Any]]:
            fresh = {k: {n: v for n, v in self.entries[k].items() if old.get(n, ...) != v} for k, old in sent.items()}
            return {k: fields for k, fields in fresh.items() if fields}

        def is_urgent() -> bool:
            return self._closed or any(fields.keys() - {"pulse"} for fields in news().values())

        with suppress(OSError):  # the reading thread reports it
            closed = False
            while not closed:
                with self._changed:
                    self._changed.wait_for(is_urgent, self._beat)
                    changes, closed = news(), self._closed
                link.sendall(_line(changes))
                for k, fields in changes.items():
                    sent[k].update(fields)
            link.shutdown(socket.SHUT_WR)
