"""`python -m testbed.strict_mount FOLDER MOUNT` shows a folder under Lustre's and BeeGFS's rules.

Each mount is one client. It remembers names, their absence and their attributes for a second, as
BeeGFS does for folders. It never renames onto a folder that exists, as BeeGFS does not, and it has
no locks, as Lustre under `noflock`. While the file FOLDER.broken exists, everything gives EIO.
"""

import errno
import os
import sys
from pathlib import Path

import fuse

_STAT = ("st_mode", "st_nlink", "st_uid", "st_gid", "st_size", "st_atime", "st_mtime", "st_ctime")


class Strict(fuse.Operations):
    chmod = staticmethod(os.chmod)
    mkdir = staticmethod(os.mkdir)
    open = staticmethod(os.open)
    rmdir = staticmethod(os.rmdir)
    unlink = staticmethod(os.unlink)

    def __init__(self, root):
        self.root = root

    def __call__(self, operation, path, *arguments):
        if operation != "release" and Path(f"{self.root}.broken").exists():
            raise fuse.FuseOSError(errno.EIO)
        return super().__call__(operation, f"{self.root}{path}", *arguments)

    def getattr(self, path, handle=None):
        found = os.fstat(handle) if handle else os.lstat(path)
        return {key: getattr(found, key) for key in _STAT}

    def readdir(self, path, handle):
        return [".", "..", *(entry.name for entry in Path(path).iterdir())]

    def create(self, path, mode):
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)

    def read(self, path, size, offset, handle):
        return os.pread(handle, size, offset)

    def write(self, path, data, offset, handle):
        return os.pwrite(handle, data, offset)

    def truncate(self, path, length, handle=None):
        os.truncate(path, length)

    def release(self, path, handle):
        os.close(handle)

    def rename(self, path, new):
        if Path(f"{self.root}{new}").is_dir():
            raise fuse.FuseOSError(errno.EEXIST)
        Path(path).rename(f"{self.root}{new}")

    def lock(self, *_):
        raise fuse.FuseOSError(errno.ENOSYS)


if __name__ == "__main__":
    caches = dict.fromkeys(("entry_timeout", "negative_timeout", "attr_timeout"), 1)
    fuse.FUSE(Strict(sys.argv[1]), sys.argv[2], foreground=True, hard_remove=True, **caches)
