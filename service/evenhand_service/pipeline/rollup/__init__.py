"""One partition's running results. `fold` explains how they are kept exact."""

from evenhand_service.pipeline.rollup.rollup import Rollup

__all__ = ["Rollup"]
