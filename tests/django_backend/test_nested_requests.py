"""Requests that are made in-process, by a test or by another request's view."""

import pytest


@pytest.fixture(params=[False, True], ids=["autocommit", "atomic"])
def site(request, migrated):
    migrated.database = {"ATOMIC_REQUESTS": request.param}
    return migrated


def test_a_view_keeps_its_tenant_whatever_becomes_of_its_own_request(site):
    site.run_scenario()


def test_open_bodies_each_keep_their_tenant(site):
    site.run_scenario()


def test_what_a_view_set_by_sql_reaches_its_own_body_and_no_later_request(site):
    site.run_scenario()


def test_a_file_that_the_server_reads_by_itself_has_its_tenant(site):
    site.run_scenario()


def test_a_response_s_own_close_has_its_tenant(site):
    site.run_scenario()


def test_an_async_view_keeps_its_tenant_too(migrated):
    migrated.run_scenario()


def test_a_callback_that_was_registered_with_no_tenant_gets_none(site):
    site.run_scenario()


def test_a_request_made_inside_another_starts_clean_and_leaves_the_outer_its_tenant(migrated):
    migrated.run_scenario()
