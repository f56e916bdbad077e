"""GeoDjango on the pool: `"ENGINE": "agensgraph_django.postgis"`."""
