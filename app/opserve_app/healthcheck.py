"""A container's health check: exits 0 if the server here is ready, with or without TLS."""

import os
import ssl
import sys
from contextlib import suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection

_LOOPBACK = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


def is_ready() -> bool:
    """Uses no proxy. The certificate is for the service's name, so it is not checked."""
    host, port = os.getenv("OPSERVE_HOST", ""), int(os.getenv("OPSERVE_PORT") or 8000)
    host = _LOOPBACK.get(host, host)
    unchecked = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unchecked.check_hostname, unchecked.verify_mode = False, ssl.CERT_NONE
    for connection in (HTTPConnection(host, port), HTTPSConnection(host, port, context=unchecked)):
        with suppress(OSError, HTTPException):
            connection.request("GET", "/readyz")
            return connection.getresponse().status == 200
    return False


if __name__ == "__main__":
    sys.exit(not is_ready())
