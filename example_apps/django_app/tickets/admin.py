from django.contrib import admin

from .models import Screening, Ticket

admin.site.register(Screening, list_display=["film", "seats"], search_fields=["film"])
admin.site.register(Ticket, list_display=["screening", "seat"], list_filter=["screening"])
