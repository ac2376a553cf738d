"""Stops the worker when EC2 gives notice. It asks nobody unless a setting names the metadata service."""

import asyncio

from rollbox.aws.metadata import POLL_SECONDS, Metadata
from rollbox.errors import Fault
from rollbox.jobs.site import Site, log, pause


class SpotWatch:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._metadata = Metadata(site.options.metadata_endpoint) if site.options.metadata_endpoint else None
        self._deaf = False

    async def look(self) -> None:
        try:
            if self._metadata and (notice := await asyncio.to_thread(self._metadata.spot_notice)):
                self._site.stop(f"the spot instance will {notice.action} at {notice.time}")
            self._deaf = False
        except Fault as error:
            if not self._deaf:
                log.warning("a spot interruption would go unnoticed: %s", error)
            self._deaf = True

    async def watch(self, until: asyncio.Event) -> None:
        every = min(POLL_SECONDS, self._site.options.beat)
        while self._metadata and not await pause(every, until, self._site.stopping):
            await self.look()
