"""The one body of logic behind the blocking client and the asyncio client.

It is written as coroutines over a `Transport`. The blocking transport's coroutines never suspend,
so the blocking client runs a call to its end with a single `send`, and needs no event loop.
"""
