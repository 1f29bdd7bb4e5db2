"""Serving the site's style sheets, scripts and icons."""

from django.http import HttpRequest, HttpResponseBase
from servestatic.middleware import ServeStaticMiddleware


class StaticFilesMiddleware(ServeStaticMiddleware):
    """Skips ServeStatic for unknown paths. With autorefresh, it would search the disk on every request."""

    async def __call__(self, request: HttpRequest) -> HttpResponseBase:
        if request.path_info in self.files:
            return await super().__call__(request)
        return await self.get_response(request)
