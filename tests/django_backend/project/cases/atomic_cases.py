"""An `atomic()` block in which an error was caught."""

from contextlib import suppress

import pytest
from asgiref.sync import async_to_sync
from box.models import Ticket
from box.views import path, urlpatterns
from django import db
from django.db import connection, transaction
from django.http import HttpResponse
from django.test import AsyncClient, Client

from agensgraph_pool.errors import TransactionAborted

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True)
def first_seat_is_sold(transactional_db):
    Ticket.objects.create(seat=1)


def seats():
    return list(Ticket.objects.order_by("seat").values_list("seat", flat=True))


def swallow_a_failed_save():
    with suppress(db.IntegrityError):
        Ticket.objects.create(seat=1)


def swallow_a_failed_query():
    with suppress(db.DataError):
        connection.execute_query("SELECT 1 / 0")


@pytest.mark.parametrize("swallow", [swallow_a_failed_save, swallow_a_failed_query])
def test_a_block_that_lost_a_write_raises(swallow):
    with pytest.raises(TransactionAborted) as raised, transaction.atomic():
        Ticket.objects.create(seat=2)
        swallow()
    assert (isinstance(raised.value, db.Error), seats()) == (True, [1])


def test_an_inner_block_that_lost_a_write_raises_and_spares_the_outer():
    with transaction.atomic():
        Ticket.objects.create(seat=2)
        with pytest.raises(TransactionAborted), transaction.atomic():
            Ticket.objects.create(seat=3)
            swallow_a_failed_save()
    assert seats() == [1, 2]


def test_a_block_that_lost_no_write_is_quiet():
    with transaction.atomic():
        seats()
        swallow_a_failed_save()
    with transaction.atomic():
        Ticket.objects.create(seat=2)
        with transaction.atomic():
            swallow_a_failed_save()
        with suppress(db.IntegrityError), transaction.atomic():
            Ticket.objects.create(seat=3)
            Ticket.objects.create(seat=1)
    assert seats() == [1, 2]


def test_a_rollback_that_the_program_asked_for_is_quiet():
    with transaction.atomic():
        Ticket.objects.create(seat=2)
        swallow_a_failed_save()
        transaction.set_rollback(True)
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        Ticket.objects.create(seat=2)
        swallow_a_failed_save()
        raise ZeroDivisionError
    assert seats() == [1]


def sell(request, status):
    Ticket.objects.create(seat=2)
    swallow_a_failed_save()
    return HttpResponse(status=status)


urlpatterns.append(path("sell/<int:status>", sell))


@pytest.mark.parametrize(("given", "sent"), [(201, 500), (303, 500), (409, 409)])
def test_a_view_that_lost_a_write_answers_no_success(monkeypatch, given, sent):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    options = {"raise_request_exception": False}
    for post in Client(**options).post, async_to_sync(AsyncClient(**options).post):
        assert (post(f"/sell/{given}").status_code, seats()) == (sent, [1])


def sell_and_close(request, seat):
    Ticket.objects.get_or_create(seat=seat)
    db.close_old_connections()
    return HttpResponse()


urlpatterns.append(path("sell_and_close/<int:seat>", sell_and_close))


@pytest.mark.parametrize(("seat", "sent"), [(1, 200), (2, 500)])
def test_nor_does_one_that_closed_its_connection_after_a_write(monkeypatch, seat, sent):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    answer = Client(raise_request_exception=False).post(f"/sell_and_close/{seat}")
    assert (answer.status_code, seats()) == (sent, [1])


def lose_the_connection():
    with pytest.raises(db.OperationalError), transaction.atomic():
        connection.execute_query("SELECT pg_terminate_backend(pg_backend_pid())")


def try_again(request):
    lose_the_connection()
    Ticket.objects.create(seat=2)
    return HttpResponse()


urlpatterns.append(path("try_again", try_again))


def test_another_connection_takes_over_from_one_that_a_block_lost():
    connection.close()
    assert Client().post("/try_again").status_code == 200
    lose_the_connection()
    assert seats() == [1, 2]


def test_none_takes_over_in_silence_from_one_that_had_a_tenant():
    connection.execute_query("SET app.tenant = north")
    lose_the_connection()
    with pytest.raises(db.OperationalError):
        seats()
    connection.close()
