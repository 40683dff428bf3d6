"""The gRPC server: its services, its addresses, its health and its end."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from inferd.errors import FailedPrecondition
from inferd.transport.addresses import Address, TcpAddress, UnixAddress
from inferd.v1 import (
    blobs_pb2_grpc,
    cache_pb2_grpc,
    compiler_pb2_grpc,
    devices_pb2_grpc,
    history_pb2_grpc,
    inference_pb2_grpc,
    intermediates_pb2_grpc,
    jobs_pb2_grpc,
    models_pb2_grpc,
    sessions_pb2_grpc,
    status_pb2_grpc,
    text_pb2_grpc,
    traces_pb2_grpc,
    tuning_pb2_grpc,
    usage_pb2_grpc,
)
from inferd.wire.sizes import CHUNK_SIZE, expect_chunks
from inferd_daemon.ipc.limits import MESSAGE_ALLOWANCE, spare_descriptors
from inferd_daemon.services import Services
from inferd_daemon.serving import sockets
from inferd_daemon.serving.access import Access
from inferd_daemon.serving.activity import Activity
from inferd_daemon.serving.grpc.inference import InferenceService, SessionService
from inferd_daemon.serving.grpc.interceptor import Interceptor
from inferd_daemon.serving.grpc.jobs import JobService
from inferd_daemon.serving.grpc.models import (
    BlobService,
    CacheService,
    CompilerService,
    IntermediateService,
    ModelService,
    TuningService,
)
from inferd_daemon.serving.grpc.monitoring import (
    DeviceService,
    HistoryService,
    StatusService,
    TraceService,
    UsageService,
)
from inferd_daemon.serving.grpc.streams import CallStreams, LeaseStreams
from inferd_daemon.serving.grpc.text import TextService
from inferd_daemon.serving.guard import Guard
from inferd_daemon.serving.kserve import protocol_pb2_grpc
from inferd_daemon.serving.kserve.service import GRPCInferenceService
from inferd_daemon.serving.tls import Certificate

_FOR_EVER = 2**31 - 1
_LAST_WRITES_SECONDS = 0.5
_BALANCER_MEMORY_SECONDS = 30.0
_NOTICE_SECONDS = 3.0
"""How long a daemon goes on as usual after failing its health check, for a balancer to see that."""


class Server:
    def __init__(self, services: Services, access: Access) -> None:
        self.guard = Guard(access, services.why_unfit)
        self._tls = (
            _credentials(Certificate(services.settings)) if services.settings.tls_cert else None
        )
        self._services, self._is_stopping = services, False
        expect_chunks()
        self.activity = activity = Activity()
        message_limit = min(services.settings.max_request_size + MESSAGE_ALLOWANCE, 2**31 - 1)
        # grpcio applies this limit to each address.
        connections = spare_descriptors() // 2 // len(services.settings.listen)
        self._server = server = grpc.aio.server(
            interceptors=[Interceptor(activity, self.guard, services.journal.totals)],
            options=[
                ("grpc.max_receive_message_length", message_limit),
                ("grpc.max_send_message_length", -1),
                # Or it would hang up on clients for their pings during a long call.
                ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
                # The library reads a connection only during a call, so it answers these late.
                ("grpc.http2.ping_timeout_ms", _FOR_EVER),
                ("grpc.http2.settings_timeout", _FOR_EVER),
                ("grpc.keepalive_time_ms", _FOR_EVER),  # `sockets.probe_peers` does that job.
                ("grpc.http2.max_frame_size", CHUNK_SIZE),
                # One more is hung up on at once, where it would otherwise wait to be accepted.
                ("grpc.max_allowed_incoming_connections", connections),
                ("grpc.so_reuseport", 0),  # Or a second daemon could take half of the calls.
            ],
        )
        streams = CallStreams(activity, self.guard)
        leases = LeaseStreams(activity, connections // 2)  # The rest are for calls.
        servicers = [
            (blobs_pb2_grpc, BlobService(services.blobs)),
            (cache_pb2_grpc, CacheService(services.cache, services.leftovers)),
            (compiler_pb2_grpc, CompilerService(services.exporter, services.scratch)),
            (devices_pb2_grpc, DeviceService(services.engines)),
            (
                history_pb2_grpc,
                HistoryService(services.journal, services.catalog),
            ),
            (
                inference_pb2_grpc,
                InferenceService(services.inference, services.catalog, services.engines, streams),
            ),
            (intermediates_pb2_grpc, IntermediateService(services.inspector)),
            (jobs_pb2_grpc, JobService(services.jobs, services.catalog, activity, streams)),
            (
                models_pb2_grpc,
                ModelService(services.catalog, services.leases, services.sharing, leases),
            ),
            (sessions_pb2_grpc, SessionService(services.sessions, services.catalog, streams)),
            (status_pb2_grpc, StatusService(services.status)),
            (text_pb2_grpc, TextService(services.texts, services.catalog)),
            (traces_pb2_grpc, TraceService(services.recorder, services.catalog, leases)),
            (tuning_pb2_grpc, TuningService(services.tuner, services.scratch)),
            (usage_pb2_grpc, UsageService(services.usage)),
        ]
        for stubs, servicer in servicers:
            getattr(stubs, f"add_{type(servicer).__name__}Servicer_to_server")(servicer, server)
        self._names = [f"inferd.v1.{type(servicer).__name__}" for _, servicer in servicers]
        self.kserve = GRPCInferenceService(services, streams)
        protocol_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(self.kserve, server)
        self._names.append("inference.GRPCInferenceService")
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        listed = [*self._names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(listed, server)

    def is_ready(self) -> bool:
        """Whether to send this daemon calls: it has all its models, and is not about to stop."""
        return self._services.ready and not (self._is_stopping or self._services.why_unfit())

    async def start(self, addresses: Sequence[Address]) -> list[Address]:
        """Listen, and give the addresses with the ports that were chosen."""
        await self.set_ready(False)
        # Ports first: if one is taken, a server that never started would leave its sockets behind.
        ports_first = sorted(addresses, key=lambda address: isinstance(address, UnixAddress))
        bound = {address: self._bind(address) for address in ports_first}
        await self._server.start()
        return [bound[address] for address in addresses]

    async def set_ready(self, ready: bool) -> None:
        answers = health_pb2.HealthCheckResponse
        for name in ("", *self._names):
            await self._health.set(name, answers.SERVING if ready else answers.NOT_SERVING)

    async def stop(self, grace: float) -> None:
        """Take no new calls, and give the running ones so many seconds, or until cancelled."""
        self._is_stopping = True
        await self._health.enter_graceful_shutdown()
        stopping = None
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(grace):
                    if time.monotonic() - self.guard.last_balanced < _BALANCER_MEMORY_SECONDS:
                        # It must see this daemon as draining and not dead, so the port stays open.
                        await asyncio.sleep(_NOTICE_SECONDS)
                    else:
                        # gRPC itself would wait the whole time for an endless stream, such as a
                        # health watch.
                        stop = self._server.stop(grace + _LAST_WRITES_SECONDS)
                        stopping = asyncio.create_task(stop)
                        await asyncio.sleep(0)
                    await self.activity.wind_down()
        finally:
            await self._server.stop(_LAST_WRITES_SECONDS)
            if stopping:
                await stopping

    def _bind(self, address: Address) -> Address:
        try:
            if self._tls and isinstance(address, TcpAddress):
                port = self._server.add_secure_port(str(address), self._tls)
            else:
                port = self._server.add_insecure_port(str(address))
        except RuntimeError:
            raise FailedPrecondition(
                f"cannot listen on {address}; is it in use, or not yours to use?"
            ) from None
        if isinstance(address, UnixAddress):
            address.path.chmod(sockets.OWNER_AND_GROUP)
            return address
        sockets.probe_peers(port)
        return TcpAddress(address.host, port)


def _credentials(certificate: Certificate) -> grpc.ServerCredentials:
    def current() -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([certificate.pair], certificate.roots)

    def renewed() -> Any:
        """None means that the certificate stays."""
        return current() if certificate.renew() else None

    return grpc.dynamic_ssl_server_credentials(current(), renewed, bool(certificate.roots))
