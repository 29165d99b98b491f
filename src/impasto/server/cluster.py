"""A Ray cluster's devices. Each is a replica that wraps a local pool; Ray Serve places, routes and replaces them."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from impasto._files import home
from impasto.errors import DeviceError, ImpastoError
from impasto.pipeline.devices import DeviceOptions
from impasto.server.config import MAX_TRIES, WorkerOptions
from impasto.server.http_errors import RefusedError
from impasto.server.local import LocalPool
from impasto.server.tasks import EstimateRequest, GenerateTask, ModelRef, OnReport, Report, Task, TaskStarted

LOCAL = "local"
_APPLICATION = "impasto"
_MOST_SENDS = 3 * MAX_TRIES  # a request also has to be sent again when it only waited at a replica that died


def _model_id(model_ref: ModelRef) -> str:
    return f"{model_ref.model} {model_ref.vae} {model_ref.text_encoders}"


def _replica_class() -> Any:
    from ray import serve

    class Replica:
        async def __init__(self, options: WorkerOptions, first: ModelRef, state: str) -> None:  # type: ignore[misc]
            os.environ["IMPASTO_HOME"] = state  # all share one store, whose locks prevent duplicate builds
            self._pool = LocalPool(options)
            await self._advertise(_model_id(first))  # so that the first requests spread over all replicas

        @serve.multiplexed(max_num_models_per_replica=1)  # type: ignore[untyped-decorator]
        async def _advertise(self, model_id: str) -> str:
            """Tell Ray's router which model this replica holds. The worker does the loading."""
            return model_id

        async def run(self, task: Task) -> AsyncIterator[Report | ImpastoError]:
            if isinstance(task, GenerateTask):
                await self._advertise(_model_id(task.model_ref))
            reports = asyncio.Queue[Report | None]()
            running = asyncio.ensure_future(self._pool.run(task, reports.put_nowait))
            running.add_done_callback(lambda _: reports.put_nowait(None))
            try:
                while (report := await reports.get()) is not None:
                    yield report
                await running
            except ImpastoError as error:
                yield error  # if raised, the error would arrive wrapped in a traceback
            finally:
                running.cancel()

        async def estimate(self, request: EstimateRequest) -> dict[str, Any] | ImpastoError:
            try:
                return await self._pool.estimate(request)
            except ImpastoError as error:
                return error

    return Replica


class _ReplicaPlacement(NamedTuple):
    device: DeviceOptions  # each replica's device, with its share of the threads
    resources: dict[str, int]  # what each replica asks of Ray
    fewest: int
    most: int
    room: int  # how many replicas the cluster can hold now


def _place_replicas(device: DeviceOptions, replicas: tuple[int, int] | None) -> _ReplicaPlacement:
    """Divide the cluster's cards, or else its cores, among the replicas."""
    import ray

    cards = int(ray.cluster_resources().get("GPU", 0))
    on_cards = device.device.startswith(("cuda", "tensorrt")) or (device.device == "auto" and cards > 0)
    nodes = [int(node["Resources"]["CPU"]) for node in ray.nodes() if node["Alive"] and "CPU" in node["Resources"]]
    if not (usual := cards if on_cards else len(nodes)) and not replicas:
        raise DeviceError(f"The Ray cluster has no {'GPU' if on_cards else 'CPU'}. Pass another --device.")
    fewest, most = replicas or (usual, usual)
    if on_cards:
        return _ReplicaPlacement(device, {"num_gpus": 1, "num_cpus": 0}, fewest, most, cards)
    per_node = -(-most // max(1, len(nodes)))
    threads = device.threads or max(1, min(nodes, default=1) // per_node)
    room = sum(cores // threads for cores in nodes)
    return _ReplicaPlacement(replace(device, threads=threads), {"num_cpus": threads}, fewest, most, room)


class RayPool:
    def __init__(self, address: str, options: WorkerOptions, first: ModelRef, replicas: tuple[int, int] | None) -> None:
        """`replicas` has the fewest and the most. By default there is one for each card, or else for each node."""
        _connect(address)
        from ray import serve

        self._is_own = address == LOCAL
        device, resources, fewest, most, room = _place_replicas(options.devices[0], replicas)
        if self._is_own and fewest > room:  # another cluster may grow, but for this one Ray would wait for ever
            raise DeviceError(f"This machine has room for {room} replicas, not {fewest}. Lower --replicas or -t.")
        self.devices, self.max_batch = most, options.max_batch
        self._waiting: list[GenerateTask] = []  # those that were sent and have not started
        # The server sends only a batch ahead for each replica, so a higher target would never be passed.
        scaling = {"min_replicas": fewest, "max_replicas": most, "target_ongoing_requests": min(2, self.max_batch / 2)}
        deployment = serve.deployment(
            _replica_class(),
            name="device",
            ray_actor_options=resources,
            max_ongoing_requests=options.max_batch,
            graceful_shutdown_wait_loop_s=0.1,
            logging_config={"enable_access_log": False, "log_level": "WARNING"},
            **({"num_replicas": most} if fewest == most else {"autoscaling_config": scaling}),
        )
        application = deployment.bind(replace(options, devices=(device,)), first, str(home().absolute()))
        # Ray's own HTTP proxy is off, so that every request passes this process's guard.
        serve.start(proxy_location="Disabled", logging_config={"log_level": "WARNING"})
        try:
            self._handle = serve.run(application, name=_APPLICATION, route_prefix=None)
        except RuntimeError as error:
            self.close()
            raise DeviceError(f"Ray could not start the replicas: {str(error).strip().splitlines()[-1]}") from error

    async def run(self, task: Task, on_report: OnReport, on_try: Callable[[], None] | None = None) -> None:
        """A request whose replica dies is sent again. Ray Serve reroutes only those that no replica had taken."""
        from ray.exceptions import RayActorError

        tries = 0

        def relay(report: Report) -> None:
            nonlocal tries
            if isinstance(report, TaskStarted):
                tries += 1
                if on_try:
                    on_try()
            on_report(report)

        for _ in range(_MOST_SENDS):
            with suppress(RayActorError):
                return await self._send(task, relay)
            if tries >= MAX_TRIES:
                break
            if isinstance(task, GenerateTask):
                task = replace(task, key=None)  # if it kills replicas, it takes no batch with it again
        raise RefusedError(500, f"The worker died each of the {tries} times that it ran this job. Ray's logs say why.")

    async def _send(self, task: Task, on_report: OnReport) -> None:
        reports = self._handle.options(stream=True, multiplexed_model_id=self._affinity(task)).run.remote(task)
        self._waiting += [task] if isinstance(task, GenerateTask) else []
        try:
            async for report in reports:
                self._waiting = [each for each in self._waiting if each is not task]
                if isinstance(report, ImpastoError):
                    raise report
                on_report(report)
        except asyncio.CancelledError:
            reports.cancel()
            raise
        finally:
            self._waiting = [each for each in self._waiting if each is not task]

    def _affinity(self, task: Task) -> str:
        """A task goes to a replica that holds its model, unless another batch waits for those already."""
        if not isinstance(task, GenerateTask):
            return ""
        rivals = (each for each in self._waiting if each.model_ref == task.model_ref)
        return "" if any(task.key is None or each.key != task.key for each in rivals) else _model_id(task.model_ref)

    async def unload(self) -> None:
        raise RefusedError(422, "Ray's replicas cannot be told to unload. With --replicas 0:N, idle ones end.")

    async def estimate(self, request: EstimateRequest) -> dict[str, Any]:
        from ray.exceptions import RayActorError

        result: dict[str, Any] | ImpastoError = DeviceError("The replica died. Ray's logs say why.")
        for _ in range(MAX_TRIES):
            with suppress(RayActorError):
                result = await self._handle.estimate.remote(request)
                break
        if isinstance(result, ImpastoError):
            raise result
        return result

    def close(self) -> None:
        import ray
        from ray import serve

        if not self._is_own:  # the cluster, and others' applications on it, stay
            serve.delete(_APPLICATION)
        ray.shutdown()


def _connect(address: str) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == LOCAL:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this keeps Ray on loopback
        os.environ.setdefault("RAY_worker_niceness", "0")
    import ray

    if address != LOCAL:
        try:
            ray.init(address, logging_level=logging.WARNING)
        except ConnectionError as error:
            raise DeviceError(f"No Ray cluster answers at {address}. Start one, or pass --ray alone.") from error
        return
    from unittest.mock import patch

    from ray._private.node import Node

    def without_dashboard(node: Any, **_: object) -> None:
        node._webui_url = ""

    # Even with the dashboard and usage statistics off, Ray starts the dashboard's process, which asks the clouds'
    # metadata addresses where it is running. No setting prevents that. If the method is renamed, this fails loudly.
    with patch.object(Node, "start_api_server", without_dashboard):
        try:
            ray.init(LOCAL, include_dashboard=False, logging_level=logging.WARNING)
        except Exception as error:  # Ray raises the bare class
            raise DeviceError(f"Ray did not start: {error}\nIt gives up on a busy machine, so try again.") from error
