"""The ASGI adapter: the middleware, its routes, and its ties to the server."""
