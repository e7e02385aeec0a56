"""Where a supervised process starts: `worker NUMBER LISTENER_FD TALLIES_FD`, or `consumer TALLIES_FD`."""

import os
import signal
import sys
import threading


def main(role: str, *numbers: str) -> None:
    # First of all, since the imports below take a while.
    threading.Thread(target=_die_with_supervisor, daemon=True).start()
    # Ctrl-C reaches the whole group, and the supervisor answers it by stopping everything in order.
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    from evenhand_service import logs
    from evenhand_service.settings import Settings

    settings = Settings.load()
    logs.configure(settings)
    if role == "consumer":
        from evenhand_service.consumer import process
        from evenhand_service.serving.heartbeat import beat

        threading.Thread(target=beat, args=tuple(map(int, numbers)), daemon=True).start()
        process.run(settings)
    else:
        from evenhand_service.serving import worker

        worker.run(settings, *map(int, numbers))


def _die_with_supervisor() -> None:
    """Standard input is a pipe that only the supervisor holds, so it ends however the supervisor does.

    There is nothing to save first: what was acknowledged is in the journal.
    """
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
