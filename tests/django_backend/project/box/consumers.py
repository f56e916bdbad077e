from channels.generic.websocket import AsyncWebsocketConsumer, WebsocketConsumer
from channels.routing import ProtocolTypeRouter, URLRouter
from django.core.asgi import get_asgi_application
from django.db import connection
from django.urls import path

WRITE = "CREATE (:note {tenant: %s, setting: %s})"
SETTING = "SELECT current_setting('app.tenant')"


class Notes(AsyncWebsocketConsumer):
    async def connect(self):
        tenant = self.scope["url_route"]["kwargs"]["tenant"]
        await connection.aset_graph(tenant)
        await connection.aset_settings({"app.tenant": tenant})
        await self.accept()

    async def receive(self, text_data):
        [(setting,)] = (await connection.aexecute_query(SETTING)).records
        await connection.aexecute_query(WRITE, [text_data, setting])
        await self.send("written")


class SyncNotes(WebsocketConsumer):
    def connect(self):
        tenant = self.scope["url_route"]["kwargs"]["tenant"]
        connection.set_graph(tenant)
        connection.set_settings({"app.tenant": tenant})
        self.accept()

    def receive(self, text_data):
        [(setting,)] = connection.execute_query(SETTING).records
        connection.execute_query(WRITE, [text_data, setting])
        self.send("written")


routes = [path("async/<tenant>", Notes.as_asgi()), path("sync/<tenant>", SyncNotes.as_asgi())]
application = ProtocolTypeRouter({"http": get_asgi_application(), "websocket": URLRouter(routes)})
