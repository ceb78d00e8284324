"""A shared file system in memory, which can fill up, fail or hang."""

import errno
import io
import os
from types import SimpleNamespace

from testbed.simulation.kernel import Event, here, sleep


class Disk:
    def __init__(self):
        # The names in each folder. A file is a list that holds its content.
        self.folders = {"": {}}
        self.full = False
        # The hosts on which every call fails, and those on which it waits.
        self.failing = set()
        self.hung = set()
        self.mended = Event()

    def path(self, path):
        return path if isinstance(path, Path) else Path(self, *str(path).rpartition("/")[::2])

    def call(self, changes=False):
        """Begins each operation. Other processes may run, and a fault may strike, in between."""
        process = here()
        if process.trap:
            process.trap_in -= 1
            if not process.trap_in:
                process.trap()
        if (changes and not process.atomic) or process.frozen or not process.alive:
            sleep(0)
        while process.host in self.hung:
            self.mended.wait()
        if process.host in self.failing:
            raise error(errno.EIO)

    def mend(self):
        self.mended.set()
        self.mended = Event()


def error(number):
    return OSError(number, os.strerror(number))


class Path:
    def __init__(self, disk, folder, name):
        self.disk = disk
        self.folder = folder
        self.name = name

    def __str__(self):
        return f"{self.folder}/{self.name}"

    def __truediv__(self, name):
        return Path(self.disk, str(self), name)

    def with_name(self, name):
        return Path(self.disk, self.folder, name)

    def absolute(self):
        return self

    expanduser = resolve = absolute
    parents = ()

    @property
    def parent(self):
        return self.disk.path(self.folder)

    def samefile(self, other):
        return str(self) == str(other)

    def _file(self):
        return self.disk.folders.get(self.folder, {}).get(self.name)

    def _existing(self):
        if (file := self._file()) is None:
            raise error(errno.ENOENT)
        return file

    def is_dir(self):
        self.disk.call()
        return str(self) in self.disk.folders

    def is_file(self):
        self.disk.call()
        return self._file() is not None

    def exists(self):
        return self.is_file() or str(self) in self.disk.folders

    def stat(self):
        self.disk.call()
        return SimpleNamespace(st_size=len(self._existing()[0]))

    def iterdir(self):
        self.disk.call()
        if (folder := str(self)) not in self.disk.folders:
            raise error(errno.ENOENT)
        return [Path(self.disk, folder, name) for name in self.disk.folders[folder]]

    def mkdir(self, parents, exist_ok):
        self.disk.call()
        self.disk.folders.setdefault(str(self), {})

    def rmdir(self):
        self.disk.call(changes=True)
        if self.iterdir():
            raise error(errno.ENOTEMPTY)
        del self.disk.folders[str(self)]

    def open(self, mode):
        self.disk.call(changes=mode[0] == "x")
        if mode[0] == "x" and self._file() is not None:
            raise error(errno.EEXIST)
        if mode[0] != "r" and self._file() is None:
            if self.folder not in self.disk.folders:
                raise error(errno.ENOENT)
            self.disk.folders[self.folder][self.name] = [b""]
        if mode[0] == "w":
            self._existing()[0] = b""
        return File(self.disk, self._existing(), mode)

    def touch(self, mode):
        self.open("ab")

    def read_bytes(self):
        self.disk.call()
        return self._existing()[0]

    def read_text(self, **_):
        return self.read_bytes().decode()

    def unlink(self, missing_ok=False):
        self.disk.call(changes=True)
        if not missing_ok:
            self._existing()
        self.disk.folders.get(self.folder, {}).pop(self.name, None)

    def replace(self, target):
        self.disk.call(changes=True)
        self.disk.folders[target.folder][target.name] = self._existing()
        del self.disk.folders[self.folder][self.name]


class File(io.BytesIO):
    """It reads what was there when it was opened, as an NFS client may."""

    def __init__(self, disk, content, mode):
        super().__init__(content[0])
        self.disk = disk
        self.content = content
        self.mode = mode

    def write(self, data):
        self.disk.call(changes=self.mode[0] == "x")
        old = self.content[0]
        start = len(old) if self.mode[0] == "a" else self.tell()
        if self.disk.full and start + len(data) > len(old):
            raise error(errno.ENOSPC)
        self.content[0] = old[:start] + data + old[start + len(data) :]
        return super().write(data)

    def fileno(self):
        return -1
