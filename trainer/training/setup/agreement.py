"""Refuses a node whose data or code is not that of the others, and names the host and the file."""

import json
import socket
from collections import Counter
from collections.abc import Callable
from typing import Any

from trainer.checkpoint.compatibility import changed_files
from trainer.checkpoint.format import checksum
from trainer.data import DataInfo
from trainer.distributed.world import World
from trainer.run import user_code
from trainer.utils.errors import InputError


def require_same_data(info: DataInfo, world: World, has_trained: bool) -> None:
    """All ranks call it together. `has_trained` says that this node has, in this launch."""

    def difference(usual: Any, other: Any) -> str:
        return f"sees other data ({changed_files(usual, other)})"

    _require_same(info.fingerprint, info.files, difference, world, has_trained)


def require_same_code(code: dict[str, str], world: World, has_trained: bool) -> None:
    """Compares the user's files by their digests. One that only some ranks import may stay."""

    def difference(usual: Any, other: Any) -> str:
        files = user_code.differing(other, usual)
        return f"has other code ({', '.join(files[:3])})" if files else ""

    _require_same(checksum(json.dumps(code).encode()), code, difference, world, has_trained)


def _require_same(
    digest: str, details: Any, difference: Callable[[Any, Any], str], world: World, trained: bool
) -> None:
    """The nodes that have trained are right, or else the most. The error names the first other."""
    ranks = world.gather_object((digest, trained, socket.gethostname()))
    if not world.broadcast_object(len({digest for digest, *_ in ranks}) > 1):
        return
    versions = world.gather_distinct({digest: details})
    error = None
    if world.rank == 0:
        votes = Counter(digest for digest, *_ in ranks)
        usual, _, usual_host = max(ranks, key=lambda one: (one[1], votes[one[0]]))
        how = {one: difference(versions[usual], versions[one]) for one in votes if one != usual}
        for rank, (its_digest, _, host) in enumerate(ranks):
            if not error and how.get(its_digest):
                error = InputError(
                    f"rank {rank} on {host} {how[its_digest]} than the ranks on {usual_host}; "
                    "all need the same"
                )
                error.rank = rank
    if error := world.broadcast_object(error):
        raise error
