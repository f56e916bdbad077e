"""Noticing that every connection is held by someone who is waiting for another."""

from collections.abc import Iterable
from enum import IntEnum

from ..._claim import Claim
from ..._runtime import tasks as runtime
from ..backend import AsyncSlot
from .queue import AsyncWaiter


class Stuck(IntEnum):
    NO = 0
    PERHAPS = 1
    """The holder may be waiting for the waiter, or may only have started it."""
    SURELY = 2


def count_held(claim: Claim, slots: Iterable[AsyncSlot]) -> int:
    """The connections that the claim's outermost scope holds."""
    root = claim.root
    return sum(it.root is root for slot in slots if (it := slot.claim)) if root else 0


def how_stuck(slots: Iterable[AsyncSlot], line: list[AsyncWaiter]) -> Stuck:
    """How stuck the least stuck holder is. Only a scope links a holder with a waiter."""
    least = Stuck.SURELY
    for slot in slots:
        if not (least := min(least, _how_stuck_holder(slot, line))):
            break
    return least


def _how_stuck_holder(slot: AsyncSlot, line: list[AsyncWaiter]) -> Stuck:
    held, handle, most = slot.claim, slot.find_handle(), Stuck.NO
    if not (held and (root := held.root) and handle):
        return most
    for claim in (waiter.claim for waiter in line if waiter.claim.root is root):
        if (most := max(most, _waits_for(held, handle.borrow.is_running, claim))) is Stuck.SURELY:
            break
    return most


def _waits_for(held: Claim, is_running: bool, waiter: Claim) -> Stuck:
    # A connection from getconn() may have been passed to someone else to return.
    stays = held.has_context or held.is_scopes_own
    if stays and held.worker == waiter.worker:
        return Stuck.SURELY
    if is_running:
        return Stuck.NO
    if stays and runtime.waits_for(held.worker, waiter.worker, held.is_scopes_own):
        return Stuck.SURELY
    return Stuck.PERHAPS if held.is_scopes_own or held.worker == waiter.worker else Stuck.NO
