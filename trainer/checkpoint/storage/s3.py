"""Stores checkpoints in S3, through fsspec. S3 has no rename, so writing the manifest commits."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

from trainer.checkpoint.format import CHUNK, MANIFEST
from trainer.run.lease import Fence
from trainer.utils import extras
from trainer.utils.errors import InputError

# The prefix of a marker object. A folder that has a marker and no manifest is unfinished, and not
# damaged.
_MARKER_PREFIX = ".writing_"
_DELETES_AT_ONCE = 16


class S3:
    """The `Storage` for `s3://` URLs. A checkpoint is written in place, with a marker beside it."""

    def __init__(self, url: str) -> None:
        s3fs = extras.require("s3fs", f"checkpoint.dir={url}")
        self.url = url.rstrip("/")
        self._root = self.url.removeprefix("s3://")
        self._fs = s3fs.S3FileSystem(
            use_listings_cache=False,
            skip_instance_cache=True,
            fixed_upload_size=True,  # R2 takes only parts of equal size.
        )
        self._bucket, _, self._prefix = f"{self._root}/".partition("/")
        try:
            with _as_os_errors():
                self._call("list_objects_v2", Prefix=self._prefix, MaxKeys=1)
        except (PermissionError, FileNotFoundError) as error:
            raise InputError(f"cannot use checkpoint.dir={url}: {error}") from None

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._fs.call_s3(method, Bucket=self._bucket, **arguments)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def _list(self, folder: str = "") -> set[str]:
        with contextlib.suppress(FileNotFoundError), _as_os_errors():
            return {path.rpartition("/")[2] for path in self._fs.ls(self._path(folder))}
        return set()

    def names(self, folder: str = "") -> list[str]:
        """Lists `folder`, without the checkpoints that are still being written or removed."""
        names = self._list(folder)
        marked = {name for name in names if _MARKER_PREFIX + name in names}
        return sorted(names - {name for name in marked if MANIFEST not in self._list(name)})

    def open(self, name: str) -> BinaryIO:
        """Opens an object for reading."""
        with _as_os_errors():
            return self._fs.open(self._path(name), "rb", block_size=2 * CHUNK)

    def take_over(self, fence: Fence) -> None:
        """Aborts earlier writers' uploads, and deletes their unfinished checkpoints."""
        self._fence = fence
        markers = [name for name in self._list() if name.startswith(_MARKER_PREFIX)]
        folders = [name.removeprefix(_MARKER_PREFIX) for name in markers]
        for marker, folder in zip(markers, folders, strict=True):
            with contextlib.suppress(FileNotFoundError), _as_os_errors():
                if upload_id := self._fs.cat_file(self._path(marker)).decode():
                    self._abort(f"{self._prefix}{folder}/{MANIFEST}", upload_id)
        # This only frees space: a policy may deny the listing, and MinIO's finds nothing.
        with contextlib.suppress(PermissionError), _as_os_errors():
            while uploads := self._open_uploads():
                for key, upload_id in uploads:
                    self._abort(key, upload_id)
        for folder in folders:
            self.abandon(folder)

    def _abort(self, key: str, upload_id: str) -> None:
        self._fence.check()
        self._call("abort_multipart_upload", Key=key, UploadId=upload_id)

    def _open_uploads(self) -> set[tuple[str, str]]:
        found = self._call("list_multipart_uploads", Prefix=f"{self._prefix}step_")
        return {(upload["Key"], upload["UploadId"]) for upload in found.get("Uploads", [])}

    def leave(self) -> None:
        """Does nothing, since a writer has no staging folder in S3."""

    def begin(self, folder: str) -> str:
        """Marks `folder` as unfinished, and returns it as the place for the checkpoint's files."""
        self._fence.check()
        with _as_os_errors():
            self._fs.pipe_file(self._path(_MARKER_PREFIX + folder), b"")
        return folder

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        """Opens a new object for writing. It is stored once the block ends."""
        # Exclusive, so that a thawed writer cannot replace a file of its successor's.
        with _as_os_errors(), self._fs.open(self._path(name), "xb") as file:
            yield file

    def put(self, name: str, content: bytes) -> None:
        """Uploads an object."""
        with _as_os_errors():
            self._fs.pipe_file(self._path(name), content)

    def commit(self, folder: str, manifest: bytes) -> None:
        """Uploads the manifest, which makes the checkpoint exist, and deletes the marker.

        The upload is multipart although it is small: a successor aborts the upload that the marker
        names, and that fences this writer off.
        """
        key = f"{self._prefix}{folder}/{MANIFEST}"
        with _as_os_errors():
            upload = {"Key": key}
            upload["UploadId"] = self._call("create_multipart_upload", **upload)["UploadId"]
            tag = self._call("upload_part", PartNumber=1, Body=manifest, **upload)["ETag"]
            self._fs.pipe_file(self._path(_MARKER_PREFIX + folder), upload["UploadId"].encode())
            self._fence.check()
            parts = {"Parts": [{"PartNumber": 1, "ETag": tag}]}
            self._call("complete_multipart_upload", MultipartUpload=parts, **upload)
        self._delete(_MARKER_PREFIX + folder)

    def abandon(self, folder: str) -> None:
        """Deletes `folder` unless it has been committed, and then its marker."""
        if MANIFEST not in self._list(folder):
            self._delete(folder)
            with _as_os_errors():  # Some servers have real folders, and an empty one looks damaged.
                self._call("delete_object", Key=f"{self._prefix}{folder}/")
        self._delete(_MARKER_PREFIX + folder)

    def remove(self, folder: str) -> None:
        """Deletes a checkpoint. It is marked first, so that what is left never looks damaged."""
        self.begin(folder)
        self._delete(f"{folder}/{MANIFEST}")
        self.abandon(folder)

    def rename(self, folder: str, new: str) -> None:
        """Copies a checkpoint's objects to the folder `new`, and removes the original."""
        with _as_os_errors():
            for name in self._list(folder):
                self._fs.cp_file(self._path(f"{folder}/{name}"), self._path(f"{new}/{name}"))
        self.remove(folder)

    def _delete(self, name: str) -> None:
        """Deletes an object or a folder's objects, each by a request of its own.

        The reply to a batch is a success even if it has deleted nothing.
        """
        with _as_os_errors(), ThreadPoolExecutor(_DELETES_AT_ONCE) as pool:
            keys = [path.partition("/")[2] for path in self._fs.find(self._path(name))]
            self._fence.check()
            list(pool.map(lambda key: self._call("delete_object", Key=key), keys))


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

    try:
        yield
    except NoCredentialsError as error:
        raise PermissionError(str(error)) from error
    except (BotoCoreError, ClientError) as error:
        raise OSError(str(error)) from error
