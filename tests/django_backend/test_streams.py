"""A streamed body has the tenant that it was made under, whoever reads it or closes it."""

import pytest

each_handler = pytest.mark.parametrize("name", ["wsgi", "asgi"])


@each_handler
def test_a_body_keeps_its_tenant_through_any_middleware(migrated, name):
    migrated.run_scenario(name=name)


@each_handler
def test_two_bodies_of_one_request_keep_their_own_tenants(migrated, name):
    migrated.run_scenario(name=name)


@each_handler
def test_the_body_of_a_client_that_left_cleans_up_as_its_tenant(migrated, name):
    migrated.run_scenario(name=name)


def test_a_scope_in_a_request_makes_plain_threads_name_their_tenant(migrated):
    migrated.run_scenario()


def test_a_cursor_keeps_its_tenant_through_another_s_block(migrated):
    migrated.run_scenario()
