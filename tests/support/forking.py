"""A program that forks while its threads make calls: `forking.py ADDRESS FORKS`.

It prints how many children got right answers. One that hangs is ended by its alarm.
"""

import asyncio
import faulthandler
import os
import signal
import sys
import threading
import time
import traceback

import numpy as np

import inferd
from inferd.forks import no_fork
from small_models import add

ADDRESS, FORKS = sys.argv[1], int(sys.argv[2])
PLUS_ONE = add(1)


def infer(client, number, size=1):
    answer = client.infer("plus-one", {"x": np.full(size, number, np.float32)})
    assert answer["y"].tolist() == [number + 1] * size


def step(client, number):
    with client.session({"y": "x"}) as session:
        session.infer("plus-one", {"x": [number]})
        assert session.infer("plus-one", {}, outputs=["y"])["y"] == number + 2


def describe(client, _):
    assert client.model("plus-one").name == "plus-one"
    try:
        client.model("absent")
    except inferd.NotFound:
        return
    raise AssertionError


def load(client, _):
    assert client.load(PLUS_ONE, "plus-one", if_absent=True).version == 1


def submit(client, number):
    assert client.submit("plus-one", {"x": [number]}).result()["y"] == number + 1


def connect_anew(_, number):
    with inferd.connect(ADDRESS) as client:
        infer(client, number)


def in_a_loop(_, number):
    async def call():
        async with inferd.aio.connect(ADDRESS) as client:
            assert (await client.infer("plus-one", {"x": [number]}))["y"] == number + 1

    asyncio.run(call())


def infer_much(client, number):
    infer(client, number, 20_000)


WORK = [infer, infer_much, step, describe, load, submit, connect_anew, in_a_loop]


def keep_busy(client, works):
    try:
        while not done.is_set():
            for number, work in enumerate(works):
                work(client, -number)
                time.sleep(0.001)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def be_a_child(client, number):
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(30)
    try:
        WORK[number % len(WORK)](client, number)
        infer(client, number)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    if number % 50 == 7:  # Some end in the usual way, which runs finalizers.
        sys.exit()
    os._exit(0)


def report_unguarded_import(event, arguments):
    """An import in the library's calls could be under way at a fork, unless it holds that off."""
    if event == "import" and threading.get_ident() not in no_fork._inside:
        print("unguarded import of", arguments[0], flush=True)


done, right = threading.Event(), 0
sys.addaudithook(report_unguarded_import)
with inferd.connect(ADDRESS) as shared:
    shares = [WORK[:1], WORK[1:3], WORK[3:]]
    threads = [threading.Thread(target=keep_busy, args=(shared, works)) for works in shares]
    for thread in threads:
        thread.start()
    for count in range(FORKS):
        if not (pid := os.fork()):
            be_a_child(shared, count)
        right += os.waitpid(pid, 0)[1] == 0
    done.set()
    for thread in threads:
        thread.join()
    infer(shared, 5)
print(right)
