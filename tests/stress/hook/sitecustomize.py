"""Python imports this at start. An embedded server has nobody to call, so an attempt fails loudly."""

import sys
import traceback


def refuse(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo") and not (
        event == "socket.getaddrinfo" and arguments[0] == "127.0.0.1"
    ):
        print(f"Traceback of {event}{arguments}:", *traceback.format_stack(), file=sys.stderr, flush=True)
        raise PermissionError("this server may not call out")


sys.addaudithook(refuse)
