"""Downloading from the Hugging Face Hub, by addresses of the form hf://[datasets/]owner/repo[@revision][/path]."""

import posixpath
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from tenuto.runtime.messages import TenutoError, extra

ADDRESS = re.compile(
    r"hf://(?:(?P<kind>model|dataset|space)s/)?(?P<repo>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/+(?P<path>.*?))?/*"
)


class HubPath(NamedTuple):
    kind: str
    repo: str
    revision: str | None
    path: str

    @staticmethod
    def parse(address: str) -> "HubPath":
        if not (found := ADDRESS.fullmatch(address)):
            raise TenutoError(f"{address} is not a Hub address. Write hf://owner/repo[@revision][/path].")
        revision = found["revision"] and unquote(found["revision"])
        return HubPath(found["kind"] or "model", found["repo"], revision, found["path"] or "")

    def first(self, names: Iterable[str]) -> "tuple[HubPath, Path] | None":
        """Download the first of the files that exists. The names are relative to this path."""
        hub, unreachable = extra("huggingface_hub", "hub"), None
        options = {"repo_type": self.kind, "revision": self.revision}
        for path in (posixpath.normpath(posixpath.join(self.path, name)) for name in names):
            try:
                if path != "." and (file := Path(hub.hf_hub_download(self.repo, path, **options))).is_file():
                    return self._replace(path=path), file
            except hub.errors.LocalEntryNotFoundError as error:  # a later name may still be in the cache
                # A mirror may answer with a plain 404. The cache also records the files that the Hub did not have.
                status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
                if status != 404 and not hub.try_to_load_from_cache(self.repo, path, **options):
                    unreachable = " ".join(str(error.__cause__ or error).split())
            except hub.errors.EntryNotFoundError:
                continue
            except Exception as error:  # the client's own errors name their cure. Others come from a dropped download
                raise TenutoError(f"Could not get {path} from {self.repo}: {' '.join(str(error).split())}") from None
        if unreachable:
            raise TenutoError(
                f"Could not reach the Hub for {self.repo}, and the cache lacks a file of it. Check the network "
                f"connection and HF_HUB_OFFLINE. The cause: {unreachable}"
            )
        return None
