"""Who gets in, and what they may do. Every daemon here listens on loopback alone."""

import asyncio
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import msgspec
import numpy as np
import pytest
import trustme
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import inferd
import small_models
from harness import Daemon, infer_ctl, wait_until
from inferd.transport import credentials
from inferd.transport.addresses import parse
from inferd.v1 import inference_pb2, inference_pb2_grpc
from inferd_daemon.config import loading
from inferd_daemon.serving.access import Access

TOKENS = {name: secrets.token_hex(16) for name in ("admin", "web", "batch")}
X = {"x": np.ones((1, 4), np.float32)}
FOR_EVERYONE = {
    *("Check", "Watch", "ServerReflectionInfo", "GetStatus", "GetModel", "ListModels"),
    *("Infer", "StreamInfer", "SubmitJob", "StreamJobs", "GetJob", "ListJobs", "WaitJob"),
    *("GetJobResult", "CancelJob", "RemoveJobs", "RunSession", "Embed", "Rerank"),
    *("ServerLive", "ServerReady", "ServerMetadata", "RepositoryIndex", "ModelStatistics"),
    *("ModelReady", "ModelMetadata", "ModelConfig", "ModelInfer", "ModelStreamInfer"),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Tokens and PEM files. `ca` has signed all but the stranger's."""
    folder, ca = tmp_path_factory.mktemp("secrets"), trustme.CA()
    for name, token in TOKENS.items():
        (folder / name).write_text(token + "\r\n")
    ca.cert_pem.write_to_path(folder / "ca.pem")
    (other := trustme.CA()).cert_pem.write_to_path(folder / "other-ca.pem")
    for name, signer in {"server": ca, "ops": ca, "app": ca, "stranger": other}.items():
        issue(signer, folder, name)
    return folder


def issue(ca, folder, name):
    leaf = ca.issue_cert("127.0.0.1", common_name=name)
    leaf.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
    leaf.private_key_pem.write_to_path(folder / f"{name}.key")


def served_with(files):
    return {"tls_cert": files / "server.pem", "tls_key": files / "server.key"}


@pytest.fixture(scope="module")
def daemon(files, shared_cache):
    """With TLS and tokens."""
    config = "".join(f'[tokens.{name}]\nfile = "{files / name}"\n' for name in ("web", "batch"))
    own = Daemon(
        config,
        token_file=files / "admin",
        log_level="debug",
        cache_dir=shared_cache,
        **served_with(files),
    )
    with closing(own):
        own.start().connect().load(small_models.relu(), "m")
        yield own


@pytest.fixture
def connect(daemon, files):
    tls = inferd.Tls(files / "ca.pem")
    return lambda who: inferd.connect(daemon.tcp_address, token=TOKENS.get(who, who), tls=tls)


def codes(daemon, files, token):
    """The status of every RPC that the daemon lists, each called with an empty message."""
    with grpc.insecure_channel(daemon.address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        pool = descriptor_pool.DescriptorPool(database)
        services = [pool.FindServiceByName(name) for name in database.get_services()]
    found, secure = {}, grpc.ssl_channel_credentials((files / "ca.pem").read_bytes())
    metadata = [("authorization", f"Bearer {token}")] if token else []
    with grpc.secure_channel(daemon.tcp_address, secure) as channel:
        for service in services:
            for method in service.methods:
                stub = channel.stream_stream(f"/{service.full_name}/{method.name}")
                call = stub(iter([b""]), metadata=metadata, timeout=30)
                try:
                    next(call, None)
                    found[method.name] = "OK"
                except grpc.RpcError as failure:
                    found[method.name] = failure.code().name
                call.cancel()
    return found


@pytest.mark.parametrize("token", [None, "wrong" * 8, TOKENS["admin"][:-1]], ids=range(3))
def test_no_rpc_answers_without_a_known_token(daemon, files, token):
    found = codes(daemon, files, token)
    assert found.keys() > FOR_EVERYONE
    assert set(found.values()) == {"UNAUTHENTICATED"}


def test_an_inference_token_is_denied_every_rpc_but_those_for_running_models(daemon, files):
    found = codes(daemon, files, TOKENS["web"])
    found.pop("List", None)  # Only newer health services have it.
    assert {name for name, code in found.items() if code != "PERMISSION_DENIED"} == FOR_EVERYONE


def test_an_inference_token_runs_models_but_cannot_trace_a_call(connect):
    with connect("web") as client:
        assert client.infer("m", X)["y"].sum() == 4
        with pytest.raises(inferd.PermissionDenied, match="token:web may only run models"):
            client.profile("m", X)
        with pytest.raises(inferd.PermissionDenied):
            client.load(small_models.matmul(1024), "large")


def test_an_inference_token_cannot_hold_up_others_by_calling_itself_a_suspect(daemon, files):
    """A suspect would wait until it could run alone, and so for ever."""
    admin = daemon.connect()
    admin.load(small_models.counter(), "endless")
    tensor = {"data_type": "DATA_TYPE_FLOAT32", "shape": [1, 4], "data": bytes(16)}
    call = inference_pb2.InferRequest(model="m", inputs={"x": {"tensor": tensor}}, suspect=True)
    secure = grpc.ssl_channel_credentials((files / "ca.pem").read_bytes())
    channel = grpc.secure_channel(daemon.tcp_address, secure)
    with channel, ThreadPoolExecutor(1) as pool, admin.session() as session:
        pool.submit(session.infer, "endless", {"n": 2**62})
        wait_until(lambda: any(each.steps for each in admin.sessions()))
        stub, token = inference_pb2_grpc.InferenceServiceStub(channel), TOKENS["web"]
        assert stub.Infer(call, timeout=20, metadata=[("authorization", f"Bearer {token}")]).outputs
    admin.remove("endless")


def test_the_administrators_token_does_everything_but_get_a_lane(daemon, files, connect):
    found = codes(daemon, files, TOKENS["admin"])
    assert not {"UNAUTHENTICATED", "PERMISSION_DENIED"} & set(found.values())
    assert found["OpenLane"] == "FAILED_PRECONDITION"
    with connect("admin") as client:
        client.remove(client.load(small_models.add(1), "own").name)


def test_jobs_and_their_keys_are_private_to_a_token(connect):
    with connect("web") as web, connect("batch") as batch, connect("admin") as admin:
        job = web.submit("m", X, key="same").wait(30)
        assert batch.submit("m", X, key="same").id != job.id
        stolen = batch.submit("m", X)  # A handle on batch's connection, with web's id put in it.
        msgspec.structs.force_setattr(stolen._awaitable, "id", job.id)
        for attempt in (stolen.result, stolen.wait, stolen.cancel, lambda: batch.job(job.id)):
            with pytest.raises(inferd.NotFound):
                attempt()
        assert {each.owner for each in batch.jobs()} == {"token:batch"}
        batch.remove_jobs()
        assert admin.job(job.id).result()["y"].sum() == web.job(job.id).result()["y"].sum() == 4


def test_the_command_and_the_async_client_read_the_environment(daemon, files, monkeypatch):
    address, ca = daemon.tcp_address, files / "ca.pem"
    env = {"INFERD_CA": ca, "INFERD_TOKEN_FILE": files / "web"}
    assert "ready" in infer_ctl("status", address=address, env=env).stdout
    assert "administrator" in infer_ctl("trace", "start", address=address, env=env, status=1).stderr
    assert (
        "INFERD_TOKEN"
        in infer_ctl("status", address=address, env={"INFERD_CA": ca}, status=1).stderr
    )
    monkeypatch.setenv("INFERD_CA", str(ca))
    monkeypatch.setenv("INFERD_TOKEN", TOKENS["web"])

    async def main():
        async with inferd.aio.connect(address) as client:
            return await client.infer("m", X)

    assert asyncio.run(main())["y"].sum() == 4


def test_no_token_reaches_the_log(daemon, connect):
    connect("web").close()
    with pytest.raises(inferd.Unauthenticated) as refusal:
        connect(guess := "a-guess-at-the-token")
    said = (daemon.folder / "log").read_text() + str(refusal.value)
    assert "UNAUTHENTICATED" in said
    assert not [token for token in [guess, *TOKENS.values()] if token in said]


def test_a_failure_of_tls_says_what_to_try(daemon, files):
    with pytest.raises(inferd.Unavailable, match="if the daemon there uses TLS"):
        inferd.connect(daemon.tcp_address)
    with pytest.raises(inferd.Unavailable, match=r"cannot agree on TLS.*(?i:verif)"):
        inferd.connect(daemon.tcp_address, tls=inferd.Tls(files / "other-ca.pem"))


def test_client_certificates_admit_and_name_callers_and_the_daemons_own_is_renewed(
    start_daemon, shared_cache, files, tmp_path
):
    issue(own_ca := trustme.CA(), tmp_path, "server")
    own_ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    daemon = start_daemon(
        tls_client_ca=files / "ca.pem",
        tls_admins="ops",
        cache_dir=shared_cache,
        **served_with(tmp_path),
    )

    def connect(name, ca=tmp_path / "ca.pem"):
        pair = (files / f"{name}.pem", files / f"{name}.key") if name else ()
        return inferd.connect(daemon.tcp_address, tls=inferd.Tls(ca, *pair))

    with connect("ops") as ops, connect("app") as app:
        ops.load(small_models.relu(), "m")
        assert app.submit("m", X).owner == "cert:app"
        with pytest.raises(inferd.PermissionDenied):
            app.remove("m")
    for name in (None, "stranger"):
        with pytest.raises(inferd.Unavailable, match="client certificate"):
            connect(name)

    (tmp_path / "server.pem").write_bytes((files / "server.pem").read_bytes())
    connect("app").close()  # With only half of the new pair there, the old one serves.
    (tmp_path / "server.key").write_bytes((files / "server.key").read_bytes())
    connect("app", files / "ca.pem").close()


def test_loopback_can_require_a_token_without_tls(start_daemon, files):
    daemon = start_daemon(token_file=files / "admin")
    with pytest.raises(inferd.Unauthenticated, match="wants a token"):
        inferd.connect(daemon.tcp_address)
    inferd.connect(daemon.tcp_address, token=TOKENS["admin"]).close()


def test_an_answer_holds_nothing_of_an_earlier_callers(start_daemon):
    """The daemon's memory for a gRPC call is reused, and outputs lie in it with gaps between."""
    graph = "(uint8[N] x) => (uint8[N] y, uint8[N] z) { y = Identity(x)  z = Identity(x) }"
    client = (daemon := start_daemon()).connect("grpc")
    client.load(small_models.model(graph), "m")
    client.infer("m", {"x": np.full(50_000, 255, np.uint8)})
    tensor = {"data_type": "DATA_TYPE_UINT8", "shape": [5001], "data": bytes(5001)}
    call = inference_pb2.StreamInferRequest(
        head={"model": "m", "inputs": {"x": {"tensor": tensor}}}
    )
    with grpc.insecure_channel(daemon.address) as channel:
        _, payload = inference_pb2_grpc.InferenceServiceStub(channel).StreamInfer(iter([call]))
    assert len(payload.chunk) > 2 * 5001
    assert not any(payload.chunk)


@pytest.mark.parametrize(
    ("given", "allowed"),
    [
        ("", False),
        ("token_file", False),
        ("tls_cert tls_key", False),
        ("tls_cert tls_key token_file", True),
        ("tls_cert tls_key tls_client_ca", True),
        ("insecure", True),
    ],
)
def test_beyond_loopback_takes_tls_and_credentials_or_insecure(files, given, allowed):
    known = {"token_file": files / "admin", "tls_client_ca": files / "ca.pem", "insecure": True}
    flags = {name: str((known | served_with(files))[name]) for name in given.split()}
    access = Access(loading.load(flags, None))
    access.check_addresses([parse("localhost:1"), parse("[::1]:1")])
    try:
        access.check_addresses([parse("0.0.0.0:1")])
    except inferd.InvalidArgument:
        assert not allowed
    else:
        assert allowed


def test_the_client_sends_no_token_in_the_clear_beyond_loopback_unless_told_to():
    far = parse("example.invalid:1")
    with pytest.raises(inferd.InvalidArgument, match="unencrypted"):
        credentials.find(far, TOKENS["web"], None)
    found = credentials.find(far, TOKENS["web"], False)
    assert found.token == TOKENS["web"]
    assert TOKENS["web"] not in repr(found)


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ({"token_file": "missing"}, "cannot read"),
        ({"token_file": "ca.pem"}, "must hold one token"),
        ({"tls_cert": "server.pem"}, "both tls_cert and tls_key"),
        ({"tls_cert": "server.pem", "tls_key": "app.key"}, "not a certificate and its"),
    ],
)
def test_a_wrong_secret_stops_the_start_with_the_reason(files, flags, says):
    with closing(Daemon(**{name: files / file for name, file in flags.items()})) as daemon:
        with pytest.raises(AssertionError, match=says):
            daemon.start()
        assert daemon.process.wait(30) == 2
