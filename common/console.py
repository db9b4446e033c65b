"""What a script says and how it ends: messages, errors, exit statuses, and keeping secrets out of all three."""

import gc
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NoReturn, TextIO

SECRETS = (
    (re.compile(r"(?<=://)[^/\s]+@"), "***@"),  # user:password@host
    (re.compile(r"(://[^\s?]+\?)[^\s'\"]*=[^\s'\"]*?(?=[:,)]?(?:[\s'\"]|$))"), r"\1***"),  # a signed URL's query
    (re.compile(r"\bhf_[A-Za-z0-9]{30,}"), "hf_***"),
)
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # text from data must not steer the terminal
RANK_ERROR_WAIT_S = 10

_log: Path | None = None
_backlog: list[str] = []  # what was said before there was a run folder
_interrupted = False


class Stop(Exception):
    """Ends the process with one line and an exit status."""

    status = 1
    label = "error"


class UserError(Stop):
    """Bad flags or input. The message names the file or flag, the cause and the way out."""

    status = 2


class Diverged(Stop):
    """A step's loss or gradient was not finite."""

    status = 3
    label = "diverged"

    @classmethod
    def at(cls, step: int, loss: float, grad_norm: float) -> "Diverged":
        figures = f"loss {loss:.4g} and gradient norm {grad_norm:.4g}"
        return cls(f"step {step} has {figures}, and was not applied; lower the learning rate")


class Interrupted(Stop):
    """A signal arrived and the run has been saved."""

    label = "interrupted"

    def __init__(self, message: str, signum: int) -> None:
        super().__init__(message)
        self.status = 128 + signum


def redact(text: str) -> str:
    for pattern, replacement in SECRETS:
        text = pattern.sub(replacement, text)
    return text


def is_speaker() -> bool:
    """One process on each machine prints."""
    return os.environ.get("LOCAL_RANK", "0") == "0"


def begin_log() -> None:
    """What an earlier call in this process said, such as a dry run, is no part of the next run's log."""
    _backlog.clear()
    say_once.cache_clear()


def log_to(path: Path | None) -> None:
    """From here on, copy all that is said to `path`, beginning with what was said since `begin_log`."""
    global _log
    _log, earlier = path, _backlog.copy()
    _backlog.clear()
    for text in earlier:
        record(text)


def record(text: str) -> None:
    """Write to the log alone."""
    if _log is None:
        _backlog.append(text)
        return
    with suppress(OSError), _log.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(redact(text) + "\n")


def _write_around_bars(line: str, stream: TextIO) -> bool:
    """Without tqdm's lock: forked processes share it, and one that is killed while it holds it would hang the rest."""
    if tqdm := getattr(sys.modules.get("tqdm"), "tqdm", None):
        with suppress(RuntimeError):  # another thread has just added a bar
            tqdm.write(line, file=stream, end="", nolock=True)
            return True
    return False


def say(text: str, *, stderr: bool = False) -> None:
    """Print and log. No locale, closed pipe or character can make this raise."""
    text = CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", redact(text))
    record(text)
    if is_speaker():
        stream = sys.stderr if stderr else sys.stdout
        encoding = getattr(stream, "encoding", None) or "utf-8"
        text = text.encode(encoding, "backslashreplace").decode(encoding)
        with suppress(OSError):
            if not _write_around_bars(text + "\n", stream):
                print(text + "\n", end="", file=stream)
            stream.flush()


@lru_cache(maxsize=1 << 16)
def say_once(text: str) -> None:
    """Once for each run."""
    say(text)


def warn(text: str) -> None:
    say(f"warning: {text}", stderr=True)


def reason(error: BaseException) -> str:
    """A library's exception as part of a one-line message."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return text.strip().split("\n")[0][:300] or type(error).__name__


def leave(error: Stop) -> NoReturn:
    message = " ".join(str(error).split("\n"))
    if not is_speaker() and not isinstance(error, Interrupted):
        # The ranks usually fail alike. torchrun then ends this one once the speaker has printed and left;
        # leaving first could get the speaker killed before it prints. Only a lone failure outlasts the wait.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        time.sleep(RANK_ERROR_WAIT_S)
        message = f"rank {os.environ.get('RANK')}: {message}"
        os.environ["LOCAL_RANK"] = "0"
    say(f"{error.label}: {message}", stderr=True)
    sys.exit(error.status)


def _on_interrupt(signum: int, frame: object) -> None:
    global _interrupted
    _interrupted = True
    raise KeyboardInterrupt


def repeat_lost_interrupt() -> None:
    """Python drops a Ctrl-C that lands in a finalizer or in the collector's callback, and some libraries catch one."""
    if _interrupted:
        raise KeyboardInterrupt


def launch(main: Callable[[], object]) -> None:
    """Run a script's `main`, turning its ways to stop into one line on stderr and an exit status.

    The libraries' objects live to the end, and the garbage collector would spend a second or two on looking through
    them. So a script turns it off for its imports; here it comes back on, for newer objects alone.
    """
    from common import files  # it imports this module

    files.remember_code(*files.shared_code())
    gc.freeze()
    gc.enable()
    gc.set_threshold(*gc.get_threshold()[:2], 100)  # else later imports set off one full pass after another
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job goes on ignoring it
        signal.signal(signal.SIGINT, _on_interrupt)
    try:
        main()
    except Stop as error:
        leave(error)
    except KeyboardInterrupt:
        leave(Interrupted("stopped at once; a run's last checkpoint stands", signal.SIGINT))
    finally:
        triton = re.findall(r"\d+", getattr(sys.modules.get("triton"), "__version__", ""))
        # Triton's later releases print a list of what is not collected at exit.
        gc.unfreeze() if list(map(int, triton[:2])) > [3, 7] else gc.freeze()
