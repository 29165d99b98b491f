"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class Metrics:
    def __init__(self) -> None:
        own = self.registry = CollectorRegistry()
        ProcessCollector(registry=own)
        self.responses = Counter("impasto_responses", "HTTP responses.", ("route", "status"), registry=own)
        self.jobs = Counter("impasto_jobs", "Accepted jobs that have ended.", ("outcome", "model"), registry=own)
        self.retries = Counter("impasto_retries", "Jobs that were started again.", registry=own)
        self.images = Counter("impasto_images", "Pictures made.", ("model",), registry=own)
        self.waiting = Gauge("impasto_jobs_waiting", "Jobs in the queue.", registry=own)
        self.running = Gauge("impasto_jobs_running", "Jobs on a device.", registry=own)
        self.wait = Histogram(
            "impasto_wait_seconds", "A job's time in the queue.", ("model",), buckets=_SECONDS, registry=own
        )
        self.run = Histogram(
            "impasto_run_seconds", "A job's time after that.", ("model",), buckets=_SECONDS, registry=own
        )
        self.batch_requests = Histogram(
            "impasto_batch_requests", "Requests in a job's batch.", buckets=(1, 2, 4, 8, 16), registry=own
        )


class MetricsMiddleware:
    """Counts the responses by route and status."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                # The label is the route's pattern. With the path, clients could create labels without end.
                self._metrics.responses.labels(getattr(scope.get("route"), "path", "other"), message["status"]).inc()
            await send(message)

        await self._app(scope, receive, counted)
