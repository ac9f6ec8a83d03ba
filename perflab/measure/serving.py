"""A worker's end of the pipe. It imports only the standard library, as the gate's workers must not load our perflab."""

import faulthandler
import os
import pickle
import traceback
from typing import IO, Any


class Watchdog:
    """Ends this process if a request outlasts its timeout. It needs no GIL, so it can stop compiled code too.

    For a hang, as for a crash, Python's stack goes down the pipe as text, in place of the reply.
    """

    replies: IO[bytes]
    timeout = 0.0

    @classmethod
    def restart(cls, seconds: float | None = None) -> None:
        faulthandler.dump_traceback_later(seconds or cls.timeout, file=cls.replies, exit=True)


def standard_pipes() -> tuple[int, int]:
    """Takes over standard input and output. From now on, what the user's code prints goes to standard error."""
    pipes = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return pipes


def serve(served: object, request_pipe: int, reply_pipe: int) -> None:
    """Calls the methods of `served` that are asked for, until the other end goes away."""
    requests, replies = open(request_pipe, "rb"), open(reply_pipe, "wb")  # noqa: SIM115
    Watchdog.replies = replies
    faulthandler.enable(replies, all_threads=False)
    if hasattr(os, "register_at_fork"):
        # A pool that the user's code forks would hold the pipe open after a crash.
        os.register_at_fork(after_in_child=replies.close)
    while requests.peek(1):
        method, arguments, Watchdog.timeout = pickle.load(requests)
        Watchdog.restart()
        try:
            reply: tuple[Any, Any] = getattr(served, method)(*arguments), None
        except BaseException as error:
            reply = None, (type(error).__name__, str(error), traceback.format_exc())
        faulthandler.cancel_dump_traceback_later()
        replies.write(pickle.dumps(reply))
        replies.flush()
