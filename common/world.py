"""The processes of a run, whatever the framework. This class is one process alone; `devices.Machine` is torchrun's."""

import resource
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from common.console import Diverged, UserError, reason, say, warn

T = TypeVar("T")


class World:
    rank = 0
    size = 1
    peak_flops: float | None = None  # of all ranks together, where known

    def gather(self, value: Any, *, background: bool = False) -> list[Any]:
        """Every rank's JSON value, on every rank. The checkpoint thread has a channel of its own: `background`."""
        return [value]

    def highest(self, number: int) -> int:
        """Called once a step, so that the ranks stop together."""
        return max(self.gather(number))

    def line(self, ranks: list[int]) -> Callable[[Any, int], Any]:
        """Call on every rank. Gives these ranks a channel of their own: `line(value, source)` is `source`'s value."""
        raise NotImplementedError

    def patiently(self) -> AbstractContextManager[None]:
        """Inside, wait for the other ranks for as long as an upload or a download may take."""
        return nullcontext()

    def synchronize(self) -> None:
        """Wait until this rank's device has done all that it was given."""

    def peak_memory_bytes(self) -> int | None:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def each(self, work: Callable[[], T], *, background: bool = False) -> list[T]:
        """Do `work` on every rank and share the results. One rank's `UserError` is raised on all, so none hangs."""
        try:
            outcome: dict[str, Any] = {"result": work()}
        except (UserError, Diverged) as error:
            outcome = {"error": str(error), "diverged": isinstance(error, Diverged)}
        outcomes = self.gather(outcome, background=background)
        for outcome in outcomes:
            if "error" in outcome:
                raise (Diverged if outcome["diverged"] else UserError)(outcome["error"])
        return [outcome["result"] for outcome in outcomes]

    def first(self, work: Callable[[], T], *, background: bool = False) -> T:
        """Do `work` on rank 0 and share its result or its error."""
        results: list[Any] = self.each(work if self.rank == 0 else lambda: None, background=background)
        return results[0]

    def choose_path(self, name: str, gap: float | Exception, tolerance: float) -> bool:
        """Given how far a fast kernel is from its plain twin on this rank, or how it failed: may all ranks use it?"""
        if isinstance(gap, Exception):
            fault = f"it failed: {reason(gap)}"
        else:
            fault = "" if gap <= tolerance else f"it is {gap:.1e} away from its plain twin"
        if fault := next(filter(None, self.gather(fault)), ""):
            warn(f"using the plain path in place of {name}, as {fault}")
        else:
            say(f"fast path: {name}, within {gap:.1e} of its plain twin, forward and backward")
        return not fault
