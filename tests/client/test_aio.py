"""The asyncio client."""

import asyncio
import inspect

import numpy as np
import pytest

import inferd
from inferd.transport.pool import POOL_SIZE
from small_models import add, counter

FOREVER = {"n": 2**62}


@pytest.fixture(scope="module", autouse=True)
def models(daemon):
    with daemon.connect() as client:
        client.load(add(1), "aio-plus-one")
        client.load(counter(), "aio-counter")


@pytest.fixture(params=["lane", "grpc"])
def run(daemon, request):
    """Runs a coroutine function, giving it a client."""
    address = daemon.address if request.param == "lane" else daemon.tcp_address

    async def main(scenario):
        async with asyncio.timeout(30), inferd.aio.connect(address) as client:
            return await scenario(client)

    return lambda scenario: asyncio.run(main(scenario))


async def plus_one(client, number, size=1):
    outputs = await client.infer("aio-plus-one", {"x": np.full(size, number, np.float32)})
    return outputs["y"].shape == (size,) and (outputs["y"] == number + 1).all()


async def start_endless_call(client):
    await client.infer("aio-counter", {"n": 1})
    call = asyncio.create_task(client.infer("aio-counter", FOREVER))
    done, _ = await asyncio.wait([call], timeout=0.3)
    assert not done
    return call


def test_both_clients_have_the_same_calls():
    def calls(kind):
        return {
            name: list(inspect.signature(method).parameters)
            for name, method in inspect.getmembers(kind, callable)
            if not name.startswith("_")
        }

    assert calls(inferd.aio.Client) == calls(inferd.Client)


def test_a_model_is_loaded_run_traced_and_removed(run, name):
    async def scenario(client):
        assert (await client.load(add(1), name)).inputs[0].describe() == "float32[N]"
        assert (await client.load(add(2), name, if_absent=True)).version == 1
        async with client.trace(name) as capture:
            assert (await client.infer(name, {"x": [1]}))["y"].tolist() == [2]
        assert (await client.pull_trace(capture.id)).report().runs == 1
        await client.remove_trace(capture.id)
        with pytest.raises(inferd.InvalidArgument, match="it takes x: float32"):
            await client.infer(name, {"z": [1]})
        await client.remove(name)
        assert name not in [model.name for model in await client.models()]

    run(scenario)


def test_a_call_that_is_refused_while_it_is_sending_learns_why(run):
    async def scenario(client):
        for _ in range(10):
            with pytest.raises(inferd.NotFound):
                await client.infer("absent", {"x": np.ones(2_000_000, np.float32)})

    run(scenario)


def test_an_exception_in_a_progress_callback_reaches_the_caller(daemon, client, name):
    def give_up(progress):
        raise LookupError(progress.stage)

    async def scenario():
        async with inferd.aio.connect(daemon.address) as awaited:
            await awaited.load(add(-123), name, progress=give_up)

    with pytest.raises(LookupError, match="sending"):
        asyncio.run(scenario())
    with pytest.raises(LookupError, match="sending"):
        client.load(add(-321), name, progress=give_up)


def test_many_tasks_each_get_their_own_answer(run):
    async def scenario(client):
        calls = [plus_one(client, n, size=1 + n % 3 * 3000) for n in range(150)]
        assert all(await asyncio.gather(*calls, plus_one(client, -5, size=2_000_000)))

    run(scenario)


def test_tasks_that_call_without_a_pause_do_not_starve_another(daemon):
    async def scenario():
        async with asyncio.timeout(20), inferd.aio.connect(daemon.address) as client:
            served = asyncio.Event()

            async def hog():
                while not served.is_set():
                    await plus_one(client, 0)

            async def latecomer():
                await plus_one(client, 1)
                served.set()

            await asyncio.gather(*(hog() for _ in range(POOL_SIZE)), latecomer())

    asyncio.run(scenario())


def test_cancelling_a_task_stops_its_run(run):
    async def scenario(client):
        stopped = (await client.model("aio-counter")).errors
        call = await start_endless_call(client)
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
        while (await client.model("aio-counter")).errors == stopped:
            await asyncio.sleep(0.01)

    run(scenario)


def test_tasks_cancelled_at_any_stage_use_up_no_lanes(run):
    async def scenario(client):
        for pause in (0, 0.001, 0.01, 0.05):
            calls = [asyncio.create_task(plus_one(client, n)) for n in range(2 * POOL_SIZE)]
            await asyncio.sleep(pause)
            for call in calls:
                call.cancel()
            await asyncio.wait(calls)
            assert all(call.cancelled() or call.result() for call in calls)
        assert await plus_one(client, 7)

    run(scenario)


def test_a_timeout_reaches_calls_that_run_and_calls_that_wait_for_a_lane(run):
    async def scenario(client):
        calls = [client.infer("aio-counter", FOREVER, timeout=0.3) for _ in range(POOL_SIZE + 4)]
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        assert set(map(type, outcomes)) == {inferd.DeadlineExceeded}
        assert await plus_one(client, 1)

    run(scenario)


def test_closing_a_client_fails_its_calls_rather_than_cancelling_their_tasks(run):
    async def scenario(client):
        call = await start_endless_call(client)
        await client.close()
        with pytest.raises(inferd.FailedPrecondition, match="this client is closed"):
            await call

    run(scenario)


def test_connect_can_be_awaited_and_fails_if_no_daemon_is_there(daemon, tmp_path):
    async def scenario():
        client = await inferd.aio.connect(daemon.address)
        assert (await client.status()).pid == daemon.process.pid
        await client.close()
        with pytest.raises(inferd.FailedPrecondition, match="this client is closed"):
            await client
        with pytest.raises(inferd.Unavailable, match="no daemon at"):
            await inferd.aio.connect(f"unix:{tmp_path}/none")

    asyncio.run(scenario())
