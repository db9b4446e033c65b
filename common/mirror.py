"""A run folder's copy in a store, under the same names. One process writes it, and a new machine resumes from it.

A checkpoint counts there only once its `mirror.json`, which has each file's sha256, has been written. The run's record
(config.json, metrics and so on) goes up before that, so it covers every checkpoint that counts.
"""

import json
import math
import os
import re
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from common import checkpoints, folder
from common.checkpoints import KEEP
from common.console import UserError, say, warn
from common.files import digest, file_digest, replacing, sync, writing
from common.remote import Store, Unreachable, explain

FORMAT = 1
SEAL = "mirror.json"
MARK = ".mirror"  # tells a first upload that was cut short from a plain run folder, which has no seal either
HEARTBEAT_S = float(os.environ.get("TRAINSHEET_HEARTBEAT_S") or 10)
MISSED_BEATS = 3
LOGS_EVERY_S = 60.0


class TakenOver(UserError):
    pass


def fetch_record(store: Store, local: Path) -> None:
    """Download a mirrored run's config.json, metrics, log, source/ and tokenizer/."""
    for name in filter(folder.in_record, sorted(store.list(deep=False), key=lambda name: name != "config.json")):
        for file in [name] if name in folder.RECORD_FILES else store.list(name):
            if "/." not in file:
                store.download(file, local / file)


class Mirror:
    """The caller holds `local`'s lock. `check` is given the store's config.json, and raises if it is another run's.

    A store has no lock that dies with its holder. So the holder keeps rewriting `.lease`, and one that has stopped
    changing is taken over. No clocks are compared.
    """

    def __init__(self, store: Store, local: Path, check: Callable[[dict[str, Any]], object]) -> None:
        self.store, self.url, self.local, self.check = store, store.url, local, check
        if "file" in store.protocols and Path(self.url.split("://")[-1]).resolve().is_relative_to(local.resolve()):
            raise UserError(f"{self.url} is inside the run folder, which cannot be its own mirror; choose another")
        self.run_id: str | None = None  # of the run in the store
        self.connected = False
        self.steps: set[int] = set()  # those that count
        self.keep_from: int | None = None  # set it, at any time, to spare this step and all later ones
        self._begun: set[int] = set()  # those with any file in the store
        self._kept: set[int] = set()
        self._unwanted: set[int] = set()  # sealed, but damaged or past the step that this launch resumed from
        self._sent: dict[str, tuple[int, int]] = {}
        self._in_transit: tuple[int, set[str]] = -1, set()
        if not (mark := local / ".holder").exists():
            with replacing(mark) as file:
                file.write(uuid.uuid4().hex.encode())
        self._disk = digest([socket.gethostname(), str(local.resolve()), mark.read_bytes().hex()])[:16]
        self._name = f"{self._disk} {uuid.uuid4().hex}"
        self._forerunner = self._name  # this disk's last holder, whose last beat an outage may deliver late
        self._wake, self._leaving = threading.Event(), threading.Event()
        self._heart = threading.Thread(target=self._keep_beating, daemon=True)
        self._worker: threading.Thread | None = None
        self._last_patience_s: float | None = None  # set once the run is over
        self._over_at, self._wait_for, self._complete = 0.0, -1, False

    # ---- The lease ----

    def _lease(self) -> str:
        return (self.store.read(".lease") or b"").decode(errors="replace")

    def _beat(self) -> None:
        self.store.write(".lease", f"{self._name} {uuid.uuid4().hex}".encode())

    def _keep_beating(self) -> None:
        while not self._leaving.wait(HEARTBEAT_S):
            with suppress(Unreachable):  # the next upload reports it
                if self._lease().startswith((self._name, self._forerunner)) and not self._leaving.is_set():
                    self._beat()

    def _hold(self) -> None:
        if not (lease := self._lease()):
            self.connected = False
            raise Unreachable(f"{self.url}/.lease has gone")
        if not lease.startswith((self._name, self._forerunner)):
            raise TakenOver(f"another run has taken over {self.url}, so this one writes nothing more there")
        if not lease.startswith(self._name):
            self._beat()

    def _check_run(self) -> None:
        self.run_id = None
        if (text := self.store.read("config.json")) is not None:
            config = folder.parse_config(text, f"{self.url}/config.json")
            self.check(config)
            self.run_id = config["run_id"]
        elif not self._sent and (foreign := [name for name in self.store.list(deep=False) if name in folder.OURS]):
            raise UserError(f"{self.url} has {foreign[0]} but no config.json, so it is not a run; choose another URL")

    def connect(self, sealed: bool = True) -> None:
        """Refuse another run's folder or a live one, take the lease, and see which checkpoints there are.

        Without `sealed`, something else writes the checkpoints, and the mirror carries the record alone.
        """
        self._check_run()
        names = self.store.list("checkpoints") if sealed and self.store.read(MARK) is None else []
        if names and not self._sent and not any(name.endswith(f"/{SEAL}") for name in names):
            raise UserError(f"{self.url} is a run folder, not a mirror; resume it as --out_dir, or choose another URL")
        if (seen := self._lease()) and not seen.startswith(self._disk):  # this disk's last holder has lost its lock
            say(f"{self.url} is locked; waiting up to {MISSED_BEATS * HEARTBEAT_S:g} s for a sign of its holder")
            for _ in range(MISSED_BEATS):
                time.sleep(HEARTBEAT_S)
                if self._lease() not in (seen, ""):
                    raise UserError(f"{self.url} is in use by another run; stop it or choose another URL")
            self._check_run()
        elif len(words := seen.split()) == 3 and not seen.startswith(self._name):
            self._forerunner = " ".join(words[:2])
        self._beat()
        if self._heart.ident is None:
            self._heart.start()
        found = [re.fullmatch(r"checkpoints/step_(\d{8,})/(.+)", name) for name in self.store.list("checkpoints")]
        files = [(int(match[1]), match[2]) for match in found if match]
        self._begun = {step for step, _ in files}
        self.steps = {step for step, name in files if name == SEAL}
        self._kept = {step for step, name in files if name == KEEP} & self.steps
        self._sent, self._in_transit = {}, (-1, set())
        self.connected = True

    # ---- Down ----

    def fetch_record(self) -> None:
        if self.run_id:
            folder.rescue_edits(self.local)
            fetch_record(self.store, self.local)

    def _sealed_files(self, step: int) -> dict[str, str] | str:
        """Each file's sha256, or what is wrong with the seal."""
        place = f"checkpoints/{checkpoints.name_of(step)}"
        try:
            seal = json.loads(self.store.read(f"{place}/{SEAL}") or b"")
            if seal.pop("sha256") != digest(seal):
                return f"{SEAL} fails its checksum"
            if seal["format"] > FORMAT:
                raise UserError(f"{self.url}/{place} has format {seal['format']}; upgrade Trainsheet to read it")
            if (seal["run_id"], seal["step"]) != (self.run_id, step):
                return f"{SEAL} is of another run or step"
            return dict(seal["files"])
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return f"{SEAL} is garbled"

    def _download(self, step: int, draft: Path) -> str | None:
        """What is wrong with the store's checkpoint, if anything."""
        place = f"checkpoints/{checkpoints.name_of(step)}"
        if isinstance(files := self._sealed_files(step), str):
            return files
        for name, checksum in files.items():
            if {"", ".."} & set(name.split("/")) or not self.store.download(f"{place}/{name}", draft / name):
                return f"{name} is missing"
            if file_digest(draft / name) != checksum:
                return f"{name} fails its checksum"
        return checkpoints.damage(draft) if checkpoints.MANIFEST in files else None  # damaged before it went up

    def fetch(self, step: int, local_fault: str = "") -> bool:
        """Bring a checkpoint to the local folder, if the store has it and it is sound."""
        root, name = self.local / "checkpoints", checkpoints.name_of(step)
        if step not in self.steps - self._unwanted:
            return False
        say(f"fetching {self.url}/checkpoints/{name}")
        draft = self.local / f".{name}.fetched"
        try:
            if self._download(step, draft) and (fault := self._download(step, draft)):  # once may be the wire
                warn(f"passing over the damaged checkpoint {self.url}/checkpoints/{name}: {fault}")
                self._unwanted.add(step)
                return False
            if all(step > other for other, _ in checkpoints.listed(root)):  # else the local record covers it
                self.fetch_record()
            with writing(root):
                root.mkdir(exist_ok=True)
                if step in self._kept:
                    (draft / KEEP).touch()
                if local_fault:
                    checkpoints.pass_over(root / name, local_fault, set_aside=True)
                draft.rename(root / name)
                sync(root)
            return True
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def mend(self, step: int) -> None:
        """Replace a local checkpoint whose files are not the sealed ones. For those without checksums of their own."""
        files = self._sealed_files(step) if self.connected and step in self.steps else {}
        place = self.local / "checkpoints" / checkpoints.name_of(step)
        present = set(checkpoints.files_in(place))
        for name, checksum in files.items() if isinstance(files, dict) else ():
            if name != KEEP and (name not in present or file_digest(place / name) != checksum):
                self.fetch(step, f"{name} {'fails its checksum' if name in present else 'is missing'}")
                return

    def all_damaged(self) -> bool:
        """Does the store have checkpoints, every one of which has failed to be fetched?"""
        return bool(self.steps) and self.steps == self._unwanted

    # ---- Up ----

    def send_record(self, results: bool = True) -> None:
        """Upload the files that have changed, and remove those that have gone. `results` adds exports and traces."""
        self._hold()
        names = folder.record_files(self.local, results)
        for name in names:
            with suppress(FileNotFoundError):
                status = (self.local / name).stat()
                if self._sent.get(name) != (version := (status.st_mtime_ns, status.st_size)):
                    self.store.upload(self.local / name, name)
                    self._sent[name] = version
        for name in [name for name in self._sent if not (self.local / name).exists()]:
            self.store.remove([name])
            del self._sent[name]

    def _unseal(self, step: int) -> None:
        self.store.remove([f"checkpoints/{checkpoints.name_of(step)}/{SEAL}"])
        for steps in (self.steps, self._kept, self._unwanted):
            steps.discard(step)

    def _delete(self, step: int) -> None:
        self._unseal(step)  # never half a checkpoint in view
        self.store.remove_folder(f"checkpoints/{checkpoints.name_of(step)}")
        self._begun.discard(step)
        self._in_transit = -1, set()

    def _upload(self, step: int, source: Path) -> None:
        def link(file: str, copy: str) -> None:
            try:
                os.link(file, copy)
            except OSError:
                shutil.copyfile(file, copy)

        held, place = self.local / f".{source.name}.uploading", f"checkpoints/{source.name}"
        try:
            with suppress(OSError):  # if it is pruned meanwhile, a newer one takes its place
                shutil.copytree(source, held, copy_function=link)  # links outlast the pruning, however slow the line
            names, wanted = checkpoints.files_in(held), checkpoints.files_in(source)
            if not source.exists():
                return
            if names != wanted:
                raise Unreachable(f"cannot link or copy {source} for its upload")
            if self._in_transit[0] != step:  # else go on from the file at which an outage began
                if step in self._begun:
                    self._delete(step)
                if not self.steps:
                    self.store.write(MARK, b"")
                self._begun.add(step)
                self._in_transit = step, set()
            files = {name: file_digest(held / name) for name in names if name != SEAL}
            for name in sorted(files.keys() - self._in_transit[1]):
                self.store.upload(held / name, f"{place}/{name}")
                self._in_transit[1].add(name)
            self._hold()
            seal = {"format": FORMAT, "run_id": self.run_id, "step": step, "files": files}
            self.store.write(f"{place}/{SEAL}", json.dumps(seal | {"sha256": digest(seal)}, indent=2).encode())
            self.steps.add(step)
            if len(self.steps) == 1:
                self.store.remove([MARK])
            self._kept |= {step} if KEEP in files else set()
        finally:
            shutil.rmtree(held, ignore_errors=True)

    def _catch_up(self, resumed: int, run_id: str, keep_last: int, keep_every: int) -> None:
        """Upload the checkpoints that the store lacks, the newest first. With a slow line, some are skipped."""
        if not self.connected:
            ours = self.steps - self._unwanted
            self.connect()
            self._unwanted = {step for step in self.steps if step > resumed and step not in ours}
            self._wait_for = max(self._unwanted, default=-1)  # another machine got further: leave its work for now
            if self._wait_for > max(dict(checkpoints.listed(self.local / "checkpoints")), default=-1):
                warn(
                    f"the mirror {self.url} is back, with the later step {self._wait_for}; start the run again to go "
                    "on from there. Nothing is mirrored until this run has come as far"
                )
        self.run_id = run_id
        while True:
            local = dict(checkpoints.listed(self.local / "checkpoints"))
            if max(local, default=-1) < self._wait_for:
                return
            self._hold()
            if self._sent and self.store.read("config.json") is None:  # the store has lost what it was sent
                self.connected = False
                raise Unreachable(f"{self.url}/config.json has gone")
            if local and self._unwanted and self._unwanted == self.steps:  # never leave the store without a checkpoint
                if self.steps == {step := max(local.keys() - self.steps or local)}:
                    return  # until the next save
                if step > max(self.steps):  # else the store's record covers this step, and ours would not cover theirs
                    self.send_record(results=False)
                self._upload(step, local[step])
                continue
            for step in sorted(self._unwanted):
                self._unseal(step)  # its files stay until the run has come as far again
            step = max(local.keys() - self.steps, default=-1)
            self.send_record(results=step < 0)
            if step >= 0:
                self._upload(step, local[step])
            for late in [old for old in local.keys() & self.steps - self._kept if (local[old] / KEEP).exists()]:
                self.store.write(f"checkpoints/{local[late].name}/{KEEP}", b"")
                self._kept.add(late)
            spared = {*local, *sorted(self.steps)[-keep_last:], *self._kept}
            spared |= {step for step in self.steps if keep_every and step % keep_every == 0}
            floor = math.inf if (keep_from := self.keep_from) is None else keep_from
            for old in sorted(old for old in self._begun - spared if old < min(floor, max(self.steps, default=-1))):
                self._delete(old)
            if step < 0:
                return

    def _keep_up(self, *run: Any) -> None:
        failing_since, pause = None, 0.0
        while True:
            self._wake.wait(pause)
            self._wake.clear()
            last_patience_s = self._last_patience_s
            try:
                self._catch_up(*run)
            except (Unreachable, OSError) as error:
                now = time.monotonic()
                if failing_since is None:
                    warn(f"the mirror is falling behind, and is retried in the background: {explain(error)}")
                    failing_since, pause = now, 0.25
                pause = min(2 * pause, 30 if last_patience_s is None else 2)
                if last_patience_s is not None and now - max(failing_since, self._over_at) >= last_patience_s:
                    return
                continue
            except Exception as error:
                warn(f"the run goes on without its mirror: {explain(error)}")
                self.connected = False
                return
            if failing_since is not None and not self._unwanted:
                say(f"the mirror {self.url} has caught up")
            failing_since, pause = None, LOGS_EVERY_S
            if last_patience_s is not None:
                self._complete = True
                return

    def start(self, resumed: int, run_id: str, keep_last: int, keep_every: int) -> None:
        """From now on, keep the store up with the folder, in the background. `resumed` is -1 for a fresh start."""
        self._unwanted |= {step for step in self.steps if step > resumed}
        self.steps = self.steps if self.connected else set()
        self.store.patience_s = min(self.store.patience_s, 5)  # enough for a hiccup; `_keep_up` sits out the rest
        self._worker = threading.Thread(
            target=self._keep_up, args=(resumed, run_id, keep_last, keep_every), daemon=True
        )
        self._worker.start()

    def wake(self, *_: object) -> None:
        self._wake.set()

    def finish(self, patience_s: float) -> None:
        """Wait until all is uploaded, or until the store has failed for so long."""
        if not self._worker:
            return
        self._over_at, self._last_patience_s = time.monotonic(), patience_s
        self.wake()
        self._worker.join(3)
        if self._worker.is_alive():
            say(f"waiting for the mirror {self.url}; two Ctrl-Cs leave it as it is")
            self._worker.join()
        step = max((step for step, _ in checkpoints.listed(self.local / "checkpoints")), default=None)
        if self._complete and self._unwanted:
            self._complete = False
            warn(f"the mirror {self.url} is at the later step {max(self._unwanted)}, and is left as it is")
        elif not self._complete:
            has = f"step {max(self.steps)}" if self.steps else "no checkpoint from this launch"
            warn(f"the mirror {self.url} is incomplete, with {has}; the same command again uploads the rest")
        elif step is not None:
            say(f"mirrored step {step} to {self.url}")

    def close(self) -> None:
        """Send the log's last lines, and give up the lease. One that stays only delays a start on another machine."""
        self._leaving.set()
        if not self.connected or (self._worker and (self._worker.is_alive() or not self._complete)):
            return
        self.store.patience_s = 0
        self._heart.join(HEARTBEAT_S + 5)
        with suppress(UserError, OSError):
            if self._worker:
                self.send_record()
            self._hold()
            self.store.remove([".lease"])
