"""A build hook that mends an editable install of a tree whose symbolic links were lost.

In a checkout, `cohortq/events` and the other layers are links to the top-level folders. A zip of the repository holds
them as plain files, and the sdist leaves them out. A wheel is built from the top-level folders and needs no links.
"""

from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LAYERS = ("events", "projections", "services", "workers")


class LinkLayers(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, object]) -> None:
        for layer in LAYERS if version == "editable" else ():
            link = Path(self.root, "cohortq", layer)
            if not link.is_dir():
                link.unlink(missing_ok=True)
                link.symlink_to(Path("..", layer))
