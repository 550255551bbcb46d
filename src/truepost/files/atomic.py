"""Atomic writes that never replace a user's file.

A manifest in the directory lists the digest of each file that truepost wrote there. A file that
is not listed, or has been modified since, is never replaced or deleted.
"""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from truepost.errors import InputError

type Writer = Callable[[Path], object]

MANIFEST = ".truepost.json"


def write_files(directory: Path, writers: Mapping[str, Writer]) -> None:
    """Replace the files that truepost wrote in `directory`, once all the new ones are on disk."""
    require_writable(directory, writers)
    with _create_staging_directory(directory) as staging:
        for name, write in writers.items():
            _write_and_sync(staging / name, write)
        require_writable(directory, writers)
        old = _read_managed_digests(directory)
        new = {name: _compute_digest(staging / name) for name in writers}
        # Both sets are listed, so that either is recognized if the renaming is interrupted.
        text = json.dumps(sorted({*old.items(), *new.items()}), indent=1)
        _write_and_sync(staging / MANIFEST, lambda path: path.write_text(text, encoding="utf-8"))
        for name in (MANIFEST, *new):
            os.replace(staging / name, directory / name)
        for name in old.keys() - new.keys():
            (directory / name).unlink(missing_ok=True)


def write_new_file(path: Path, content: bytes) -> None:
    """Write one file, unless it exists with different content."""
    with _create_staging_directory(path.parent) as staging:
        if os.path.lexists(path) and _compute_digest(path) != hashlib.sha256(content).hexdigest():
            raise InputError(f"{path} exists. Delete it, or choose another name.")
        _write_and_sync(staging / path.name, lambda staged: staged.write_bytes(content))
        os.replace(staging / path.name, path)


def require_writable(directory: Path, names: Iterable[str]) -> None:
    """Raise InputError if `directory` is not writable, or one of `names` is a user's file."""
    with _create_staging_directory(directory):
        managed = _read_managed_digests(directory)
        for name in names:
            if os.path.lexists(directory / name) and name not in managed:
                raise _create_conflict_error(directory / name)


def name_subdirectories(model_names: Iterable[str]) -> list[str]:
    """A safe and unique directory name for each model."""
    slugs: list[str] = []
    for name in model_names:
        slug = re.sub(r"\W+", "-", name.replace(".py", "")).strip("-").lower() or "model"
        while slug in slugs:
            slug += "-again"
        slugs.append(slug)
    return slugs


def _read_managed_digests(directory: Path) -> dict[str, str]:
    """The digest of each file that still matches the manifest."""
    if not os.path.lexists(manifest := directory / MANIFEST):
        return {}
    try:
        entries = {(name, digest) for name, digest in json.loads(manifest.read_bytes())}
    except (ValueError, TypeError) as error:
        raise _create_conflict_error(manifest) from error
    existing = {name for name, _ in entries} & set(os.listdir(directory))
    return dict({(name, _compute_digest(directory / name)) for name in existing} & entries)


def _create_conflict_error(path: Path) -> InputError:
    return InputError(
        f"{path} was not written by truepost, or has been modified since, so it will not be "
        "replaced. Move it, or choose another directory."
    )


def _compute_digest(path: Path) -> str:
    if path.is_symlink() or not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_and_sync(path: Path, write: Writer) -> None:
    write(path)
    # A full disk may raise no error until the data are flushed.
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def _create_staging_directory(directory: Path) -> Iterator[Path]:
    """A temporary directory on the same file system, from which a rename is atomic."""
    try:
        if directory.exists() and not directory.is_dir():
            raise InputError(f"{directory} is a file, expected a directory.")
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".truepost-", dir=directory) as staging:
            yield Path(staging)
    except OSError as error:
        raise InputError(f"Cannot write in {directory}: {error.strerror or error}.") from error
