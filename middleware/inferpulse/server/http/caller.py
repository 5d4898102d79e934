"""What one request's headers and body say of its tenant, its priority, its targets and its size."""

from starlette.types import Scope

from inferpulse.schema.engine import MAX_SEQUENCES
from inferpulse.schema.facts import PolicyChosen
from inferpulse.schema.tenants import Targets
from inferpulse.server.admission.callers import tenant_name
from inferpulse.server.admission.gateway import read_gateway_headers
from inferpulse.server.admission.request_policy import RequestPolicy, own_priority
from inferpulse.server.admission.ticket import RequestDescription
from inferpulse.server.http.request_services import RequestServices
from inferpulse.server.requests.state import RequestState
from inferpulse.server.wire.request_body import RequestBodyReader


class Caller:
    """Only a node that has tenants, targets or a limit makes one for each request."""

    __slots__ = ("_gateway", "_scope", "_services", "_told", "tenant")

    def __init__(self, services: RequestServices, scope: Scope) -> None:
        self._services, self._scope = services, scope
        self._gateway = None
        self._told: tuple[str | None, str | None, Targets] | None = None
        self.tenant: str | None = None
        if services.config.gateway is not None:
            self._gateway = read_gateway_headers(scope.get("headers", ()))
            self.tenant = self._gateway.tenant
        if self.tenant is None and services.callers is not None:
            try:
                self.tenant = services.callers.tenant_of(scope)
            except Exception as error:
                services.errors.note("tenant_from", error)

    def note_policy(self, state: RequestState, own: int | None = None) -> RequestPolicy:
        policy = self._services.node.policies.policy_for(self.tenant, self._gateway, own)
        if (told := (self.tenant, policy.priority, policy.targets)) != self._told:
            self._told, services = told, self._services
            services.link.record(PolicyChosen(services.clock.monotonic(), state.id, *told))
        return policy

    def read_body(self, state: RequestState, body: RequestBodyReader) -> None:
        """As far as it has arrived."""
        if self.tenant is None and self._services.body_fields.tenant_path:
            self.tenant = tenant_name(body.tenant)
            if self.tenant is not None:
                state.tenant = self.tenant
                self.note_policy(state)

    def describe(
        self, state: RequestState, body: RequestBodyReader, read: int
    ) -> RequestDescription:
        """For the gate. `read` is the bytes of the body so far."""
        body.catch_up()
        self.read_body(state, body)
        # Of a repeated header, the first is the one that the engine reads.
        headers, engine = (
            dict(reversed(list(self._scope.get("headers", ())))),
            self._services.node.engine,
        )
        own = own_priority(
            headers.get(engine.priority_header), body.priority, engine.priority_order
        )
        length = headers.get(b"content-length", b"")
        return RequestDescription(
            state.received_at,
            state.operation,
            self.note_policy(state, own),
            state.stream if body.done else body.stream,
            max(read, int(length) if length.isdigit() and len(length) < 16 else 0),
            min(body.choices or 1, MAX_SEQUENCES),
            body.max_tokens,
            state,
        )
