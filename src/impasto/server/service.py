"""The state that all routes share."""

from collections.abc import Callable
from typing import Annotated

from fastapi import Depends, Request

from impasto.server.a1111.options import A1111Options
from impasto.server.client_text import ClientText
from impasto.server.config import ServerConfig
from impasto.server.jobs import JobRegistry, ServerJob
from impasto.server.metrics import Metrics
from impasto.server.model_index import ModelIndex
from impasto.server.tasks import DevicePool, GenerateTask
from impasto.server.validation import ParsedRequest, RequestValidator


class Service:
    def __init__(self, config: ServerConfig, model_index: ModelIndex, pool: DevicePool) -> None:
        self.config, self.model_index, self.pool = config, model_index, pool
        self.metrics, self.validator = Metrics(), RequestValidator(model_index)
        self.jobs = JobRegistry(pool, config.max_queue, self.metrics)
        self.for_client = ClientText(model_index)
        self.options = A1111Options(model_index.first)

    async def start_job(self, parse: Callable[[], ParsedRequest], client: Request) -> ServerJob:
        """Parse and validate a request on the validator's thread, and start its job."""

        def checked() -> tuple[GenerateTask, tuple[str, ...]]:
            parsed = parse()
            return self.validator.validate(parsed), parsed.notes

        with self.jobs.reserve():
            task, notes = await self.validator.run(checked)
            return self.jobs.start(task, client, notes)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDep = Annotated[Service, Depends(_service)]
