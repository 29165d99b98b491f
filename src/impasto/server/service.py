"""All that the routes share."""

from collections.abc import Callable
from typing import Annotated

from fastapi import Depends, Request

from impasto.server.a1111.options import Options
from impasto.server.config import Config
from impasto.server.jobs import Job, Jobs
from impasto.server.metrics import Metrics
from impasto.server.model_index import Collection
from impasto.server.tasks import Drawing, Pool
from impasto.server.validation import Clerk, Wish


class Service:
    def __init__(self, config: Config, collection: Collection, pool: Pool) -> None:
        self.config, self.collection, self.pool = config, collection, pool
        self.metrics, self.clerk = Metrics(), Clerk(collection)
        self.jobs = Jobs(pool, config.max_queue, self.metrics)
        self.options = Options(collection.first)

    async def draw(self, make_wish: Callable[[], Wish], client: Request) -> Job:
        def checked() -> tuple[Drawing, tuple[str, ...]]:
            wish = make_wish()
            return self.clerk.check(wish), wish.notes

        with self.jobs.place():
            drawing, notes = await self.clerk.do(checked)
            return self.jobs.start(drawing, client, notes)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]
