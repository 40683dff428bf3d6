"""The one body of logic behind the blocking client and the asyncio client.

Each call is a coroutine that waits only through a `transport.waiting.Waiter`.
"""
