import errno
import os

import pytest

from truepost.errors import InputError
from truepost.files.atomic import MANIFEST, write_files, write_new_file


def write_contents(directory, **contents):
    write_files(
        directory, {n: lambda path, t=text: path.write_text(t) for n, text in contents.items()}
    )


def read_contents(directory):
    return {path.name: path.read_text() for path in directory.iterdir() if path.name != MANIFEST}


def test_write_replaces_only_manifest_files(tmp_path):
    (tmp_path / "notes").write_text("user_data")
    write_contents(tmp_path, page="old", stale="old", edited="old")
    (tmp_path / "edited").write_text("edited by user")
    write_contents(tmp_path, page="new")
    assert read_contents(tmp_path) == {
        "page": "new",
        "notes": "user_data",
        "edited": "edited by user",
    }


@pytest.mark.parametrize("kind", ["foreign", "edited", "link", "manifest"])
def test_other_files_are_never_overwritten(tmp_path, kind):
    write_contents(tmp_path, first="old", **({"page": "old"} if kind == "edited" else {}))
    (tmp_path / "target").write_text("user_data")
    if kind == "link":
        (tmp_path / "page").symlink_to(tmp_path / "target")
    else:
        (tmp_path / (MANIFEST if kind == "manifest" else "page")).write_text("user_data")
    before = read_contents(tmp_path)
    with pytest.raises(InputError, match="not written by truepost"):
        write_contents(tmp_path, first="new", page="new")
    assert read_contents(tmp_path) == before


@pytest.mark.parametrize(
    ("error", "expected_error"),
    [
        (OSError(errno.ENOSPC, "No space left"), InputError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_failed_write_preserves_earlier_results(tmp_path, error, expected_error):
    def write_partially(path):
        path.write_text("ha")
        raise error

    write_contents(tmp_path, page="old", draws="old")
    with pytest.raises(expected_error):
        write_files(
            tmp_path, {"page": lambda path: path.write_text("new"), "draws": write_partially}
        )
    assert read_contents(tmp_path) == {"page": "old", "draws": "old"}


def test_interrupted_rename_does_not_lock_directory(tmp_path, monkeypatch):
    write_contents(tmp_path, page="old", draws="old")
    rename = os.replace

    def interrupt_at_draws(source, target):
        if target.name == "draws":
            raise KeyboardInterrupt
        rename(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", interrupt_at_draws)
        write_contents(tmp_path, page="new", draws="new")
    write_contents(tmp_path, page="newer", draws="newer")
    assert read_contents(tmp_path) == {"page": "newer", "draws": "newer"}


def test_single_file_is_new_or_unchanged(tmp_path):
    write_new_file(tmp_path / "data.csv", b"1")
    write_new_file(tmp_path / "data.csv", b"1")
    with pytest.raises(InputError, match="exists"):
        write_new_file(tmp_path / "data.csv", b"2")
    assert read_contents(tmp_path) == {"data.csv": "1"}
    with pytest.raises(InputError, match="is a file"):
        write_contents(tmp_path / "data.csv", page="new")
