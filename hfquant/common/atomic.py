"""Writes output whole or not at all: it is built beside its destination, then renamed into place."""

import ctypes
import gc
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from hfquant.errors import InputError


@contextmanager
def replacing(path: Path, follow_link: bool = True) -> Iterator[Path]:
    """Yields a temporary path to write one file to. If the block succeeds, that file replaces `path`.

    The file keeps its permissions. If `path` is a symlink, its target is replaced, or without `follow_link` the link.
    """
    target = Path(os.path.realpath(path)) if follow_link else path
    if target.exists() and not target.is_file():
        raise InputError(f"{path} is a folder or a device. Give the path of a file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name[:32]}.") as scratch:
        partial = Path(scratch, path.name)
        yield partial
        _flush(partial)
        _copy_permissions(target, partial)
        partial.replace(target)


@contextmanager
def staged(output: Path, check: Callable[[], None], carry_over: Callable[[Path], None]) -> Iterator[Path]:
    """Yields an empty folder whose contents replace those of `output` if the block succeeds.

    The yielded folder's parent is scratch space. `output` stays the same folder, with its permissions and its empty
    subfolders. `check` raises if it must not be replaced, and runs under a lock, before the block and after it.
    `carry_over` is given the new folder at the last moment, to add what it should keep of the old one.
    """
    output = output.resolve()
    _require_movable(output)
    workspace = output.with_name(f".{output.name}.hfquant-partial")
    fresh, previous = workspace / "result", workspace / "previous"
    with _locked(output):
        try:
            _recover(previous, output)
            shutil.rmtree(workspace, ignore_errors=True)  # a run that was killed may have left files
            check()
            fresh.mkdir(parents=True)
            _copy_permissions(output, fresh)
            yield fresh
            for path in fresh.rglob("*"):
                _flush(path)
            check()
            carry_over(fresh)
            _move_into_place(fresh, output, previous)
        finally:
            _recover(previous, output)
            shutil.rmtree(workspace, ignore_errors=True)


def _require_movable(output: Path) -> None:
    if os.path.ismount(output):
        raise InputError(f"{output} is a mount point, which cannot be replaced in one step. Use a folder inside it.")
    if output.is_dir() and not os.access(output, os.W_OK):
        raise InputError(f"{output} is read-only. Make it writable, or choose another folder.")
    if sys.platform == "win32" and Path.cwd().resolve().is_relative_to(output):
        raise InputError(f"Windows cannot replace {output} while it is the current folder. Run hfquant from outside.")


@contextmanager
def _locked(output: Path) -> Iterator[None]:
    path = output.with_name(f".{output.name}.hfquant-lock")
    try:
        (lock := FileLock(path, timeout=0)).acquire()
    except Timeout:
        raise InputError(f"Another hfquant is writing {output}. Wait for it, or choose another folder.") from None
    except OSError as error:
        raise InputError(f"Cannot write beside {output}: {error.strerror}. Choose another folder.") from None
    try:
        yield
    finally:
        # POSIX must delete the file while it is held, or it could delete the next run's lock. Windows cannot delete
        # an open file, which also makes it safe to try after the release.
        with suppress(OSError):
            path.unlink()
        lock.release()
        if sys.platform == "win32":
            with suppress(OSError):
                path.unlink()


def _move_into_place(fresh: Path, output: Path, previous: Path) -> None:
    """Puts the files of `fresh` into `output`, which shows either all the old files or all the new ones.

    A shell that stands in `output` holds the folder itself, not its name. So an existing folder is swapped out for
    the new one, refilled while it is hidden, and swapped back.
    """
    if sys.platform == "win32":
        gc.collect()  # Windows cannot rename a folder while a discarded model still has a file in it open
    if not output.exists():
        fresh.rename(output)
        return
    was_current = output.samefile(os.curdir)
    for path in sorted(output.rglob("*"), reverse=True):  # a folder comes after its contents
        counterpart = fresh / path.relative_to(output)
        if path.is_dir() and not any(path.iterdir()) and not counterpart.exists():
            counterpart.mkdir(parents=True)
        _copy_permissions(path, counterpart)
    try:
        _swap(fresh, output, previous)
    except OSError as error:
        raise InputError(
            f"Cannot replace {output}: {error.strerror}. Close what is using it, or choose another folder."
        ) from None
    try:
        _refill(fresh, output)
        _swap(fresh, output, previous)
    except OSError:  # the result is in place all the same, in a new folder of the same name and permissions
        _recover(previous, output)
        if was_current:
            os.chdir(output)


def _refill(folder: Path, template: Path) -> None:
    """Makes `folder` hold the same files as `template`, and keeps the subfolders that both have."""
    for path in folder.iterdir():
        if path.is_symlink() or not path.is_dir():
            path.unlink()
        elif not (template / path.name).is_dir():
            shutil.rmtree(path)
    for path in template.iterdir():
        copy = folder / path.name
        if path.is_dir():
            copy.mkdir(exist_ok=True)
            _refill(copy, path)
        else:
            link_or_copy(path, copy)


def link_or_copy(path: Path, copy: Path) -> None:
    try:
        os.link(path, copy)
    except OSError:  # a file system without hard links
        shutil.copyfile(path, copy)
        _flush(copy)
        _copy_permissions(path, copy)


def _swap(hidden: Path, output: Path, previous: Path) -> None:
    if not _exchange(hidden, output):
        output.rename(previous)
        hidden.rename(output)
        previous.rename(hidden)


def _copy_permissions(old: Path, new: Path) -> None:
    """Gives `new` the group and mode of `old`, as far as this user and the file system allow."""
    if not (old.exists() and new.exists()) or old.is_symlink() or old.is_dir() != new.is_dir():
        return
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(new, -1, old.stat().st_gid)
    with suppress(OSError):
        shutil.copymode(old, new)


def _recover(previous: Path, output: Path) -> None:
    """Puts the old output back if a run stopped between the two renames of a non-atomic replacement."""
    if previous.exists() and not output.exists():
        previous.rename(output)


def _exchange(a: Path, b: Path) -> bool:
    """Swaps two folders atomically, where the system and the file system can."""
    if sys.platform == "win32":
        return False
    libc, current_folder, swap = ctypes.CDLL(None), -100, 2  # AT_FDCWD; RENAME_EXCHANGE or RENAME_SWAP
    if hasattr(libc, "renameat2"):
        return libc.renameat2(current_folder, os.fsencode(a), current_folder, os.fsencode(b), swap) == 0
    return hasattr(libc, "renamex_np") and libc.renamex_np(os.fsencode(a), os.fsencode(b), swap) == 0


def _flush(path: Path) -> None:
    if path.is_file():
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def require_space(folder: Path, needed: int, purpose: str) -> None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if (free := shutil.disk_usage(existing).free) < needed:
        raise InputError(
            f"Too little disk space for {purpose}: it needs {needed / 1e6:,.0f} MB, and {existing} has "
            f"{free / 1e6:,.0f} MB free. Free some, or use another disk."
        )
