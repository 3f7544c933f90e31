"""Folders of entries: the read-only `Shelf`, and the `Store` that many processes write at once."""

import contextlib
import functools
import os
import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from cutjit import settings
from cutjit.cache import files, sealed, trust
from cutjit.cache.entry import KEY, Entry

_WORKSPACE = re.compile(r"(?P<machine>[0-9a-f]{8})-(?P<pid>\d{1,9})-\w+")
# Whether a process on another machine is alive cannot be asked, but no build lasts this long.
_ABANDONED_AFTER_SECONDS = 6 * 3600


class Shelf:
    """Entries under `root/entries`, each in a folder named by its key."""

    def __init__(self, root: Path, entries: Path | None = None) -> None:
        self.root = root
        self.entries = entries or root / "entries"

    def keys(self) -> list[str]:
        return [path.name for path in files.children(self.entries) if KEY.fullmatch(path.name)]

    def read(self, key: str) -> Entry | None:
        """The verified entry, or None if there is none. Raises `DamagedError`."""
        directory = self.entries / key
        while (before := _inode(directory)) is not None:
            try:
                entry = Entry.open(directory)
                entry.read()
            except sealed.DamagedError:
                # An entry that was evicted or replaced half-way through reading it is not damaged.
                if _inode(directory) == before:
                    raise
            else:
                return entry
        return None

    def check_trust(self, entry: Entry | None = None) -> None:
        inside = (entry.directory, *(entry.directory / name for name in entry.read())) if entry else ()
        trust.check(self.root, (self.entries.parent, self.entries, *inside))


class Store(Shelf):
    """A shelf that is written to. Entries arrive and leave by renaming, so none is ever seen in part."""

    def __init__(self, root: Path) -> None:
        self.home = root / f"store-v{sealed.FORMAT}"
        super().__init__(root, self.home / "entries")
        self.locks = self.home / "locks"
        self.workspaces = self.home / "work"
        self.failures = self.home / "failures"
        self.memos = self.home / "memos"
        self.index = self.home / "index"

    def create(self) -> None:
        files.make_directory(self.root, files.PRIVATE)
        for directory in (self.entries, self.locks, self.workspaces):
            files.make_directory(directory)

    @contextlib.contextmanager
    def workspace(self) -> Iterator[Path]:
        """A private folder on the store's file system, named so that it can be cleared if we are killed."""
        self.create()
        path = Path(tempfile.mkdtemp(prefix=f"{_machine()}-{os.getpid()}-", dir=self.workspaces))
        try:
            yield path
        finally:
            files.remove(path)

    def publish(self, key: str, contents: Mapping[str, bytes], *, replace: bool = False) -> Entry:
        """Stores an entry and returns it. A sound one that is there already stays, unless `replace`."""
        entry = Entry.from_files(self.entries / key, contents)
        with self.workspace() as workspace:
            draft = workspace / "draft"
            files.write_files(draft, entry.read())
            try:
                if replace or not self.is_sound(key):
                    with contextlib.suppress(FileNotFoundError):
                        entry.directory.rename(workspace / "replaced")
                    draft.rename(entry.directory)
            except OSError:
                # Losing the race does no harm: the entry that we return holds its own files.
                if _inode(entry.directory) is None:
                    raise
        return entry

    def is_sound(self, key: str) -> bool:
        try:
            return self.read(key) is not None
        except sealed.DamagedError:
            return False

    def mark_used(self, key: str) -> None:
        """The time of an entry's last use is its folder's modification time."""
        with contextlib.suppress(OSError):
            os.utime(self.entries / key)

    def discard(self, key: str) -> bool:
        """Whether the entry was there. This makes no new folder, and so works on a full disk."""
        grave = self.workspaces / f"{_machine()}-{os.getpid()}-{os.urandom(6).hex()}"
        try:
            (self.entries / key).rename(grave)
        except FileNotFoundError:
            return False
        files.remove(grave)
        return True

    def clear_debris(self) -> int:
        """Removes the workspaces of processes that were killed, and counts them."""
        abandoned = [path for path in files.children(self.workspaces) if _is_abandoned(path)]
        for path in abandoned:
            files.remove(path)
        return len(abandoned)


def local() -> Store:
    return Store(settings.cache_dir())


def _inode(path: Path) -> int | None:
    try:
        return path.lstat().st_ino
    except OSError:
        return None


@functools.cache
def _machine() -> str:
    """Names the space in which our process id means something: one boot of one host or container."""
    identity = os.uname().nodename
    with contextlib.suppress(OSError):
        identity += Path("/proc/sys/kernel/random/boot_id").read_text()
        identity += str(Path("/proc/self/ns/pid").readlink())
    return sealed.checksum(identity.encode())[:8]


def _is_abandoned(workspace: Path) -> bool:
    owner = _WORKSPACE.fullmatch(workspace.name)
    if owner is None:
        return False
    try:
        if time.time() - workspace.lstat().st_mtime > _ABANDONED_AFTER_SECONDS:
            return True
        if owner["machine"] == _machine():
            os.kill(int(owner["pid"]), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
