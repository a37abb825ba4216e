"""Lets several jobs take short turns on one machine, so that a slow spell falls on all of them alike."""

import time

_parent = None
_waited = 0.0


def hold(connection):
    "From now on this rank takes turns, as the parent at the other end of `connection` gives them."
    global _parent
    _parent = connection


def pass_on():
    "End this rank's turn, and wait for its next. A job that has the machine to itself goes straight on."
    global _waited
    if _parent:
        start = time.perf_counter()
        _parent.send("waiting")
        _parent.recv()
        _waited += time.perf_counter() - start


def now():
    "Seconds, on a clock that stands still between turns."
    return time.perf_counter() - _waited
