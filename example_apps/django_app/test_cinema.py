"""Django makes a test database beside the one in AGENSGRAPH_DSN, and migrates it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from django.core.management import call_command
from django.db import connection, transaction
from django.test import Client

from example_apps.cinema import FILMS, GRAPH

from .tickets.models import Screening, Ticket

pytestmark = pytest.mark.django_db
needs_graph = pytest.mark.skipif(GRAPH is None, reason="Cypher needs AgensGraph")


def titles(client, text=""):
    return [film["properties"]["title"] for film in client.get("/films", {"q": text}).json()]


@needs_graph
def test_the_migrations_fill_the_graph_and_can_be_undone(client, django_assert_num_queries):
    with django_assert_num_queries(1):
        assert len(titles(client)) == len(FILMS)
    call_command("migrate", "films", "0001")
    assert titles(client) == []


@needs_graph
@pytest.mark.parametrize("turn", [1, 2])
def test_what_a_test_adds_to_the_graph_is_gone_for_the_next(client, turn):
    connection.execute_query("CREATE (:movie {title: %s})", ["Spring Tide"])
    assert titles(client, "tide") == ["Low Tide", "Spring Tide"]


@needs_graph
def test_a_film_and_its_screening_are_added_together_or_not_at_all(client):
    with pytest.raises(RuntimeError), transaction.atomic():
        connection.execute_query("CREATE (:movie {title: %s})", ["Cancelled"])
        Screening.objects.create(film="Cancelled", seats=10)
        raise RuntimeError
    assert titles(client, "Cancelled") == []
    assert not Screening.objects.filter(film="Cancelled")


def test_a_sold_ticket_shows_in_the_admin(client, admin_client):
    screening = Screening.objects.get(film="Low Tide")
    assert client.post(f"/screenings/{screening.pk}/seats/7").status_code == 201
    assert "Low Tide, seat 7" in admin_client.get("/admin/tickets/ticket/").text


@pytest.mark.parametrize(("seat", "saved"), [(0, 0), (1, 1), (24, 1), (25, 0), (99, 0), ("", 0)])
def test_the_admin_sells_only_seats_that_exist(admin_client, seat, saved):
    form = {"screening": Screening.objects.get(film="Low Tide").pk, "seat": seat}
    answer = admin_client.post("/admin/tickets/ticket/add/", form)
    assert (Ticket.objects.count(), "errorlist" in answer.text) == (saved, not saved)
    assert "errorlist" in admin_client.post("/admin/tickets/ticket/add/", {"seat": seat}).text


@pytest.mark.parametrize(
    "change", [{"seats": 0}, {"seats": 6}, pytest.param({"film": "Lo Tide"}, marks=needs_graph)]
)
def test_the_admin_keeps_a_screening_true_to_its_film_and_tickets(admin_client, change):
    screening = Screening.objects.get(film="Low Tide")
    Ticket.objects.create(screening=screening, seat=7)
    url = f"/admin/tickets/screening/{screening.pk}/change/"
    form = {"film": "Low Tide", "seats": 7}
    assert admin_client.post(url, form).status_code == 302
    assert "errorlist" in admin_client.post(url, form | change).text
    assert Screening.objects.filter(pk=screening.pk, **form)


def test_the_models_match_the_migrations(capsys):
    call_command("makemigrations", check=True, dry_run=True)
    assert "No changes" in capsys.readouterr().out


@pytest.mark.django_db(transaction=True)
def test_the_last_seat_sells_once():
    seat = f"/screenings/{Screening.objects.create(film='A Preview', seats=1).pk}/seats/1"
    with ThreadPoolExecutor(4) as buyers:
        statuses = sorted(buyers.map(lambda _: Client().post(seat).status_code, range(20)))
    assert statuses == [201] + [409] * 19
    assert Ticket.objects.count() == 1
