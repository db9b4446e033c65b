"""Uploading a finished folder to a Hugging Face repository, in the background. The token is the client's affair."""

import os
import shutil
import threading
from pathlib import Path

from common.console import UserError, reason, say, warn
from common.files import writing


class Uploads:
    def __init__(self, repo: str, path: str = "") -> None:
        """Creates the repository, private, so that a bad login fails before any training."""
        from huggingface_hub import HfApi

        self.api, self.path = HfApi(), path.strip("/")
        self._last: threading.Thread | None = None
        try:
            self.repo = self.api.create_repo(repo, private=True, exist_ok=True).repo_id
            self.api.auth_check(self.repo, write=True)  # a repository that exists lets a read-only token through
            if not self.api.repo_info(self.repo).private:
                warn(f"--hub_repo {self.repo} exists and is public, so anybody can download the model")
        except Exception as error:  # the client has many kinds
            raise UserError(
                f"--hub_repo {repo} cannot be created or written to ({reason(error)}); check the name, and run "
                "`hf auth login` or set HF_TOKEN"
            ) from error

    def send(self, folder: Path, message: str) -> None:
        """Returns at once; `folder` may then be replaced. An upload still waiting for its turn gives way to this."""
        earlier = self._last
        if earlier is None:
            for leftover in folder.parent.glob(".upload-*"):
                shutil.rmtree(leftover, ignore_errors=True)

        def upload() -> None:
            from huggingface_hub.utils import disable_progress_bars

            try:
                if earlier:
                    earlier.join()
                if self._last is thread:
                    disable_progress_bars()
                    self.api.upload_folder(
                        repo_id=self.repo, folder_path=copy, path_in_repo=self.path or None, commit_message=message
                    )
                    say(f"uploaded to {self.repo}: {message}")
            except Exception as error:
                warn(f"the upload to {self.repo} failed ({reason(error)}); the model is safe in {folder}")
            finally:
                shutil.rmtree(copy, ignore_errors=True)

        thread = threading.Thread(target=upload, daemon=True)
        copy = folder.with_name(f".upload-{id(thread):x}")
        with writing(copy):
            shutil.copytree(folder, copy, copy_function=_link_or_copy)
        self._last = thread
        thread.start()

    def wait(self) -> None:
        if self._last:
            self._last.join()


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
