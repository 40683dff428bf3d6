"""Models on the Hugging Face hub. Its library keeps the cache and draws the progress bar."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from inferd.errors import InvalidArgument, NotFound, Unavailable
from inferd.forks import no_fork

SCHEME = "hf://"
_ADDRESS = r"([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*[^/]))?/?"


class HubFile(NamedTuple):
    repository: str
    revision: str | None
    file: str
    """Empty for the whole repository."""

    def download(self) -> Path:
        """Fetch the file, unless it is cached."""
        with no_fork:
            from huggingface_hub import hf_hub_download

        with _translated(f"{SCHEME}{self.repository}/{self.file}"):
            return Path(hf_hub_download(self.repository, self.file, revision=self.revision))

    def files(self) -> list[str]:
        """All those of its repository. With no network, those in the cache."""
        with no_fork:
            from huggingface_hub import list_repo_files, snapshot_download

        try:
            with _translated(f"{SCHEME}{self.repository}"):
                return list_repo_files(self.repository, revision=self.revision)
        except Unavailable:
            with suppress(Exception):
                cached = snapshot_download(
                    self.repository,
                    revision=self.revision,
                    local_files_only=True,
                    allow_patterns=[],
                )
                return [str(path.relative_to(cached)) for path in Path(cached).rglob("*")]
            raise

    def at_commit_of(self, downloaded: Path) -> "HubFile":
        """This file in the commit that `downloaded` came from, since a branch may move."""
        depth = len(PurePosixPath(self.file).parts) - 1
        return self._replace(revision=downloaded.parents[depth].name)  # A folder of the cache.

    def beside(self, name: str) -> "HubFile":
        return self._replace(file=str(PurePosixPath(self.file).parent / name))


def locate(url: str) -> HubFile:
    """Read `hf://OWNER/REPO[@REVISION][/FILE]`, with revisions as the hub's library writes them."""
    match = re.fullmatch(_ADDRESS, url.removeprefix(SCHEME))
    if not match:
        raise InvalidArgument(
            f"{url!r} does not name a model; write hf://OWNER/REPO or hf://OWNER/REPO/FILE, "
            "such as hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
        )
    return HubFile(match[1], match[2] and unquote(match[2]), match[3] or "")


@contextmanager
def _translated(url: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise NotFound(f"{url} is gated; accept its terms on the hub, and {_log_in()}") from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise NotFound(
            f"the hub has no repository or revision for {url}; if it is private, {_log_in()}"
        ) from error
    except errors.HFValidationError as error:
        raise InvalidArgument(f"{url} is not a valid address on the hub: {error}") from error
    except Exception as error:  # Its HTTP library's errors come through, and that library changes.
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403):
            raise NotFound(
                f"the hub refuses {url} with HTTP {status}; check the name, or {_log_in()}"
            ) from error
        if status == 404:
            raise NotFound(f"the hub has no file {url}") from error
        reason = str(cause).strip().partition("\n")[0]
        raise Unavailable(f"cannot download {url}: {reason}") from error


def _log_in() -> str:
    """How to give this process a token. A service does not see that of `hf auth login`."""
    from huggingface_hub import constants

    if os.environ.get("SYSTEMD_EXEC_PID") != str(os.getpid()):
        return "run `hf auth login`"
    return (
        f"save an access token in {constants.HF_TOKEN_PATH}, owned by the service's user with "
        "mode 600, then reload the service"
    )
