import os
import signal
import stat

import pytest

from autoreorder import store
from autoreorder.store import Store

KEY, OTHER_KEY = "a" * 32, "b" * 32
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")


def test_an_entry_is_private_and_comes_back(tmp_path):
    saved = Store.made_at(tmp_path / "new")
    assert saved.load(KEY) is None
    saved.save(KEY, b"one\ntwo")
    assert saved.load(KEY) == b"one\ntwo"
    assert [stat.S_IMODE(each.stat().st_mode) for each in (saved.folder, *saved.folder.iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize("damage", ["empty", "cut", "moved", "link", "pipe", pytest.param("foreign", marks=as_root)])
def test_a_bad_entry_is_missing_and_is_replaced(tmp_path, damage):
    saved, path, other = Store(tmp_path), tmp_path / f"{KEY}.result", tmp_path / f"{OTHER_KEY}.result"
    saved.save(KEY, b"old")
    saved.save(OTHER_KEY, b"other")
    {
        "empty": lambda: path.write_bytes(b""),
        "cut": lambda: path.write_bytes(path.read_bytes()[:-3]),
        "moved": lambda: path.write_bytes(other.read_bytes()),
        "link": lambda: (path.unlink(), path.symlink_to(other)),
        "pipe": lambda: (path.unlink(), os.mkfifo(path)),
        "foreign": lambda: os.chown(path, 61002, 61002),
    }[damage]()
    assert saved.load(KEY) is None
    saved.save(KEY, b"new")
    assert (saved.load(KEY), saved.load(OTHER_KEY)) == (b"new", b"other")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_keep_the_turn(tmp_path):
    def fork(work):
        if (child := os.fork()) == 0:
            signal.alarm(20)
            work()
            os._exit(0)
        return child

    with Store(tmp_path).turn(KEY):
        loader = fork(signal.pause)
    later = fork(lambda: Store(tmp_path).turn(KEY).__enter__())
    assert os.waitpid(later, 0)[1] == 0
    assert os.waitpid(loader, os.WNOHANG) == (0, 0)
    os.kill(loader, signal.SIGKILL)
    os.waitpid(loader, 0)


def test_compiled_code_is_not_kept_where_others_can_write(tmp_path, monkeypatch):
    (shared := tmp_path / "shared").mkdir()
    monkeypatch.setenv(store.CACHE_VARIABLE, str(shared))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert store.folder_for_code() == shared / "numba"
    shared.chmod(0o777)
    assert store.folder_for_code() == tmp_path / f"autoreorder-{os.geteuid()}" / "numba"
    assert store.open_cache().folder == shared


@as_root
def test_another_users_folder_gets_a_part_of_our_own(tmp_path, monkeypatch):
    monkeypatch.setenv(store.CACHE_VARIABLE, str(tmp_path))
    os.chown(tmp_path, 61002, 61002)
    assert store.open_cache().folder == tmp_path / "autoreorder-0"
    os.chown(tmp_path, 0, 0)


def test_only_our_old_files_are_deleted(tmp_path):
    saved = Store(tmp_path)
    saved.save(KEY, b"old")
    saved.save(OTHER_KEY, b"new")
    (tmp_path / "notes.result").touch()
    for name in (KEY, "notes"):
        os.utime(tmp_path / f"{name}.result", (0, 0))
    saved.delete_unused()
    assert sorted(each.stem for each in tmp_path.iterdir()) == [OTHER_KEY, "notes"]
