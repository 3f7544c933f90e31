"""One builder per key. Locks only save work: whatever they do, results stay right."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from cutjit.cache.store import Store

_log = logging.getLogger("cutjit.cache")

# Several times the slowest build: a builder that holds its lock for longer has been stopped, or hangs.
PATIENCE_SECONDS = 15 * 60
_POLL_SECONDS = 0.05


@contextlib.contextmanager
def building(store: Store, key: str, is_needless: Callable[[], bool]) -> Iterator[None]:
    """Waits for the key's lock, which the kernel releases if its holder dies, or until `is_needless()`."""
    import filelock

    lock = filelock.UnixFileLock(store.locks / f"{key}.lock")
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not is_needless():
        try:
            lock.acquire(blocking=False)
            break
        except filelock.Timeout:
            if time.monotonic() > deadline:
                _log.warning("cutjit: tired of waiting for the holder of %s; building here", lock.lock_file)
                break
            time.sleep(_POLL_SECONDS)
        except (OSError, NotImplementedError) as error:
            _log.warning("cutjit: cannot lock %s (%s); building without a lock", lock.lock_file, error)
            break
    try:
        yield
    finally:
        lock.release()
