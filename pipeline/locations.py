"""Opens a path or URL through fsspec, and names it without its credentials."""

import os
import re
from dataclasses import dataclass, field

import fsspec
from fsspec.implementations.local import LocalFileSystem

from batchgen.pipeline.errors import UsageError

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
# A secret key may hold a slash, so in a bucket's URL the user part can reach past one.
_BUCKET_USER = re.compile(rf"\b((?:{'|'.join(_EXTRAS)})://)(?:[^/:@\s]*:[^@\s]*|[^/@\s]*)@")
_USER = re.compile(r"(://)[^/\s]*@")
# A question mark with no `=` after it is a glob's wildcard.
_QUERY = re.compile(r"(://[^?\s]*)\?[^\s'\"=/]*=(?:(?!::)[^\s'\"])*")


def without_credentials(text: str) -> str:
    """Drops the user, password and query (where signatures go) from each URL in a name or a message."""
    for pattern in (_QUERY, _BUCKET_USER, _USER):
        text = pattern.sub(r"\1", text)
    return text


def describe(error: BaseException) -> str:
    """The cause of a file system's error, fit to print."""
    cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return without_credentials(cause) or type(error).__name__


@dataclass(frozen=True)
class Location:
    """A file, folder or glob. Print and store only `name`: an HTTP `path` is the whole URL, secrets included."""

    fs: fsspec.AbstractFileSystem = field(repr=False)
    path: str = field(repr=False)
    name: str  # an absolute path, or a URL without credentials

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    def at(self, path: str) -> "Location":
        """Another path on the same file system, such as one that `fs.glob` or `fs.find` gave."""
        old, new = without_credentials(self.path), without_credentials(path)
        # The name holds what the path may lack, such as an SFTP host or the archive that the path is in.
        first, chain, rest = self.name.partition("::") if not self.is_local else (self.name, "", "")
        before, found, _ = first.rpartition(old) if old else (first, "", "")
        return Location(self.fs, path, f"{before if found else first}{new}{chain}{rest}")


def locate(url: str | os.PathLike[str]) -> Location:
    """Finds the file system of a path or URL. Whether anything is there is not checked."""
    url = os.fspath(url)
    if "://" not in url:
        path = os.path.abspath(os.path.expanduser(url))
        return Location(LocalFileSystem(), path, path)

    name, protocol = without_credentials(url), url.partition("://")[0]
    if _BUCKET_USER.search(url):
        raise UsageError(f"{name}: give the credentials in the environment or a profile, not in the URL.")
    # Other runs change a bucket, so a remembered listing would be wrong. Not every file system takes this option.
    options = {"use_listings_cache": False} if protocol in _EXTRAS else {}
    try:
        fs, path = fsspec.core.url_to_fs(url, **options)
    except ImportError as error:
        hint = f"Install batchgen with its [{_EXTRAS[protocol]}] extra." if protocol in _EXTRAS else describe(error)
        raise UsageError(f"Cannot open {name}: a package is missing. {hint}") from None
    except Exception as error:  # each file system has errors of its own
        raise UsageError(f"Cannot open {name}: {describe(error)}") from None
    return Location(fs, path, path if isinstance(fs, LocalFileSystem) else name)
