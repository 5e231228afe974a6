"""The RPCs that give tables names and tags, and remove names."""

from typing import Any

from calibfeed.contract.errors import NotFound
from calibfeed.contract.names import check_name
from calibfeed.contract.wire.recipes import refuse_unknown_fields
from calibfeed.v1 import names_pb2 as pb
from calibfeed_server.rpc.auth import admin_only, require_admin
from calibfeed_server.runtime import logs
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store.local.cache import Cache
from calibfeed_server.store.naming import Labels, Naming


class NameRpcs:
    def __init__(self, settings: Settings, cache: Cache) -> None:
        self._settings = settings
        self._cache = cache
        self._naming = Naming(settings, cache)

    async def LabelDataset(
        self, request: pb.LabelDatasetRequest, context: Any
    ) -> pb.LabelDatasetResponse:
        refuse_unknown_fields(request)
        if request.move:
            require_admin(self._settings, context.invocation_metadata(), "move a name")
        names, tags = list(request.names), dict(request.tags)
        labels = Labels(names, request.move, tags, list(request.removed_tags))
        id, catalog = await self._naming.label(await self._cache.expand(request.id), labels)
        logs.event("labelled", dataset=id, names=names, move=request.move, caller=context.peer())
        return pb.LabelDatasetResponse(
            id=id, names=catalog.named.get(id), tags=catalog.tags.get(id)
        )

    @admin_only
    async def DeleteName(
        self, request: pb.DeleteNameRequest, context: Any
    ) -> pb.DeleteNameResponse:
        if (id := await self._cache.names.remove(check_name(request.name))) is None:
            raise NotFound(f"No table is named {request.name!r}. `calibfeed ls` lists the names.")
        logs.event("name_removed", dataset=id, names=[request.name], caller=context.peer())
        return pb.DeleteNameResponse(id=id)
