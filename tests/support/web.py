"""Plain HTTP requests, with no header that the test does not give."""

import http.client
import json
from contextlib import closing
from typing import NamedTuple
from urllib.parse import urlsplit

JSON = {"Content-Type": "application/json"}


class Answer(NamedTuple):
    status: int
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


def connection(url, context=None):
    place = urlsplit(url).netloc
    if context:
        return http.client.HTTPSConnection(place, timeout=60, context=context)
    return http.client.HTTPConnection(place, timeout=60)


def request(url, body=None, headers=None, context=None):
    """With a body, it is a POST. A dict goes as JSON."""
    if isinstance(body, dict):
        body, headers = json.dumps(body), JSON | (headers or {})
    with closing(connection(url, context)) as opened:
        opened.request("GET" if body is None else "POST", urlsplit(url).path, body, headers or {})
        response = opened.getresponse()
        return Answer(response.status, response.headers, response.read())


def tensor(name, datatype, shape, data):
    return {"inputs": [{"name": name, "datatype": datatype, "shape": shape, "data": data}]}
