import pytest


@pytest.mark.cypher
def test_json_response_and_rest_framework_render_graph_values(migrated):
    renderers = ["agensgraph_django.renderers.GraphJSONRenderer"]
    migrated.settings["REST_FRAMEWORK"] = {
        "DEFAULT_RENDERER_CLASSES": renderers,
        "UNAUTHENTICATED_USER": None,
        "DEFAULT_AUTHENTICATION_CLASSES": [],
    }
    migrated.run_scenario()
