"""A run folder on machines that may share no disk. Each disk has a whole copy, which its lowest rank looks after.

So any one machine's disk is enough to resume from, whichever rank that machine gets next time.
"""

import itertools
import uuid
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from common.files import replacing, writing
from common.world import World

PIECE_BYTES = 16 << 20


class Disks:
    """Make it on every rank. It finds out which ranks see the same `folder`."""

    def __init__(self, world: World, folder: Path) -> None:
        self.world, self.folder, self.homes = world, folder, [0]  # for each rank, the keeper of its disk
        if world.size > 1:
            name = world.first(lambda: f".seen-{uuid.uuid4().hex}")
            marks = [folder / f"{name}-{rank}" for rank in range(world.size)]

            def mark() -> None:
                with writing(folder, "choose another --out_dir"):
                    folder.mkdir(parents=True, exist_ok=True)
                    marks[world.rank].touch()

            world.each(mark)
            self.homes = world.gather(next(rank for rank, path in enumerate(marks) if path.exists()))
            marks[world.rank].unlink(missing_ok=True)
        self.keepers = sorted(set(self.homes))
        self.keeper, self.shared = world.rank in self.keepers, len(self.keepers) == 1
        self._line = None if self.shared else world.line(self.keepers)

    def spread(self, source: int, root: Path, names: Iterable[str], take: bool = True) -> None:
        """Copy files under `root` from the keeper `source` to the other disks. Call it on every rank, within `each`.

        A keeper that fails still sees the transfer through, so that none is left waiting.
        """
        if not (self.keeper and (line := self._line)):
            return
        if self.world.rank == source:
            try:
                for name in names:
                    with writing(root / name), (root / name).open("rb") as file:
                        line((name, file.read(PIECE_BYTES)), source)
                        while piece := file.read(PIECE_BYTES):
                            line((name, piece), source)
            finally:
                line(None, source)
            return
        messages = iter(lambda: line(None, source), None)
        try:
            for name, pieces in itertools.groupby(messages if take else (), key=lambda message: message[0]):
                with replacing(root / name, parents=True) as copy:
                    copy.writelines(piece for _, piece in pieces)
        finally:
            deque(messages, maxlen=0)
