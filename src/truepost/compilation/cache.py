"""A bounded disk cache of compiled code, which tolerates corruption and concurrent processes."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

from platformdirs import user_cache_path

MAX_BYTES = 256 * 2**20
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def get_directory() -> Path:
    return Path(os.environ.get("TRUEPOST_CACHE") or user_cache_path("truepost")) / "kernels"


def read_entry(key: str) -> bytes | None:
    """The content stored under `key`, or None if it is absent or corrupt."""
    path = get_directory() / key
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if checksum != _compute_checksum(key, content):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return content


def write_entry(key: str, content: bytes) -> None:
    """Store `content` atomically. An unwritable directory is not an error."""
    with contextlib.suppress(OSError):
        directory = get_directory()
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=directory, delete=False) as file:
            file.write(_compute_checksum(key, content) + content)
        os.replace(file.name, directory / key)
        _evict_least_recently_used(directory)


def _compute_checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _evict_least_recently_used(directory: Path) -> None:
    entries = [(path, path.stat()) for path in directory.iterdir()]
    total_bytes = 0
    for path, stat in sorted(entries, key=lambda entry: -entry[1].st_mtime):
        total_bytes += stat.st_size
        if total_bytes > MAX_BYTES:
            path.unlink(missing_ok=True)
