"""HTTP/1.1 that answers a request for another protocol as if it had not asked.

Java's HttpClient and `curl --http2` offer `Upgrade: h2c`. At that header httptools stops parsing
and drops the body, so we parse the request again without it. Other requests cost nothing more.
"""

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class NeverUpgrades(HttpToolsProtocol):
    def _should_upgrade(self) -> bool:
        """Keeps Uvicorn from starting the request that is about to be parsed again."""
        return True

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        try:
            self._parse(memoryview(data))
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):  # the latter is a CONNECT
            self.send_400_response("Invalid HTTP request received.")

    def _parse(self, data: memoryview) -> None:
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = data[upgrade.args[0] :]
            version = self.parser.get_http_version().encode()
            lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
            lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as Uvicorn does
            self.parser.feed_data(b"\r\n".join([*lines, b"", b""]))
