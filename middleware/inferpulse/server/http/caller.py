"""What one request's headers and body say of its tenant, its priority, its targets and its size."""

from typing import Any

from starlette.types import Scope

from inferpulse.schema.engine import MAX_SEQUENCES
from inferpulse.schema.facts import PolicyChosen
from inferpulse.schema.tenants import Targets
from inferpulse.server.admission.callers import credential_of, tenant_name
from inferpulse.server.admission.gateway import read_gateway_headers
from inferpulse.server.admission.request_policy import RequestPolicy, own_priority
from inferpulse.server.admission.ticket import RequestDescription
from inferpulse.server.http.request_services import RequestServices
from inferpulse.server.requests.state import RequestState
from inferpulse.server.wire.prompt_text import PromptText
from inferpulse.server.wire.request_body import RequestBodyReader


class Caller:
    """Only a node that has tenants, targets or a limit makes one for each request."""

    __slots__ = ("_gateway", "_remote_prefill", "_scope", "_services", "_told", "tenant")

    def __init__(self, services: RequestServices, scope: Scope) -> None:
        self._services, self._scope = services, scope
        self._gateway = None
        self._remote_prefill: dict[str, Any] | None = None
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
        if self._services.node.engine.release_prefill is not None:
            self._remote_prefill = body.remote_prefill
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
        size = max(read, int(length) if length.isdigit() and len(length) < 16 else 0)
        return RequestDescription(
            state.received_at,
            state.operation,
            self.note_policy(state, own),
            state.stream if body.done else body.stream,
            body.text or PromptText(size),
            min((body.choices or 1) * body.prompts, MAX_SEQUENCES),
            body.max_tokens,
            state,
            self._credential(),
            self._remote_prefill is not None,
        )

    def ended(self, state: RequestState) -> None:
        """A request that the app never got would pin its blocks on the prefill node. The engine
        acts on a request's word here, so only on that of a caller whom the app has accepted."""
        node = self._services.node
        if (release := node.engine.release_prefill) is None:
            return
        if state.admitted_at is not None:
            node.gate.note_answer(self._credential(), is_accepted=state.is_accepted())
        elif self._remote_prefill is not None and node.gate.knows(self._credential()):
            release(state.id, self._remote_prefill)

    def _credential(self) -> int | None:
        headers, callers = self._scope.get("headers", ()), self._services.callers
        return None if callers and callers.has_listed_key(headers) else credential_of(headers)
