# Generated from _async/deadlock.py by `make sync`. Edit that file, not this one.
"""Noticing that every connection is held by someone who is waiting for another."""

from collections.abc import Iterable
from enum import IntEnum

from .._claim import Claim
from .._runtime import threads as runtime
from .backend import Slot


class Stuck(IntEnum):
    NO = 0
    PERHAPS = 1
    """Its holder may be waiting for the waiter, or may only have started it."""
    SURELY = 2


def holds_any(claim: Claim, slots: Iterable[Slot]) -> bool:
    root = claim.root
    return any((held := slot.claim) and held.scope and held.root is root for slot in slots)


def how_stuck(slots: Iterable[Slot], waiting: list[Claim]) -> Stuck:
    """Of the pool as a whole. Only borrows inside a scope can be followed."""
    return min(_of_slot(slot, waiting) for slot in slots)


def _of_slot(slot: Slot, waiting: list[Claim]) -> Stuck:
    held, handle = slot.claim, slot.find_handle()
    if not (held and held.scope and handle):
        return Stuck.NO
    stuck = (_by(held, handle.borrow.is_running, it) for it in waiting if it.root is held.root)
    return max(stuck, default=Stuck.NO)


def _by(held: Claim, is_running: bool, waiter: Claim) -> Stuck:
    # A connection from getconn() may have been passed to someone else to return.
    stays = held.is_block or held.is_scopes_own
    if stays and held.worker == waiter.worker:
        return Stuck.SURELY
    if is_running:
        return Stuck.NO
    if stays and runtime.waits_for(held.worker, waiter.worker, held.is_scopes_own):
        return Stuck.SURELY
    return Stuck.PERHAPS if held.is_scopes_own or held.worker == waiter.worker else Stuck.NO
