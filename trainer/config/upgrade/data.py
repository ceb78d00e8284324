"""The keys of the section `data` that keep an earlier release's samples as they were."""

from typing import Any


def choices(manifest: dict[str, Any]) -> dict[str, Any]:
    """Those that follow from the fields of a manifest."""
    return {}
