"""Makes Onward's supervisor talk to a server on this machine as it does to any other, through aiohttp."""

import sys

if "onward._supervisor" in getattr(sys, "orig_argv", ()):
    from onward._engines.http import connection

    connection.loopback_transport = lambda url, headers: None
