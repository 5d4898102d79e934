"""An OTLP receiver, over HTTP or gRPC, that decodes the official protobufs and can misbehave."""

import concurrent.futures
import gzip
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces

from inferpulse import ExportConfig
from tests.support.waiting import free_port, wait_until

SERVICES = {
    "traces": ("trace.v1.TraceService", traces.ExportTraceServiceRequest),
    "metrics": ("metrics.v1.MetricsService", metrics.ExportMetricsServiceRequest),
    "logs": ("logs.v1.LogsService", logs.ExportLogsServiceRequest),
}
SERVER_KIND, ERROR = 2, 2


def plain(attributes):
    def value_of(value):
        found = getattr(value, value.WhichOneof("value"))
        return [value_of(item) for item in found.values] if value.HasField("array_value") else found

    return {attribute.key: value_of(attribute.value) for attribute in attributes}


class Collector:
    """`mode` is `accept`, `hang` or `unavailable`. Until `listen`, connections are refused."""

    def __init__(self, protocol):
        self.protocol, self.port = protocol, free_port()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.mode = "accept"
        self.attempts = []
        self.headers = {}
        self.received = {signal: [] for signal in SERVICES}
        self._stop = lambda: None

    def export(self, **settings):
        """Settings that send here, and soon."""
        settings = {"export_interval": 0.05, **settings}
        return ExportConfig(endpoint=self.endpoint, protocol=self.protocol, **settings)

    def listen(self):
        self._stop = self._serve_grpc() if self.protocol == "grpc" else self._serve_http()
        return self

    def close(self):
        self.mode = "unavailable"
        self._stop()

    def spans(self, name=None):
        found = [
            SimpleNamespace(
                raw=span,
                name=span.name,
                trace=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                seconds=(span.end_time_unix_nano - span.start_time_unix_nano) / 1e9,
                attributes=plain(span.attributes),
                events=[(event.name, plain(event.attributes)) for event in span.events],
                resource=plain(group.resource.attributes),
            )
            for request in list(self.received["traces"])
            for group in request.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]
        return [span for span in found if name in (None, span.name)]

    def trace_of(self, response):
        """By name, once the request's span has arrived."""
        wanted = response.headers["x-pulse-request-id"]
        (request, *_) = wait_until(
            lambda: [
                s for s in self.spans("request") if s.attributes["inferpulse.request.id"] == wanted
            ]
        )
        return {span.name: span for span in self.spans() if span.trace == request.trace}

    def logs(self):
        return [
            record
            for request in list(self.received["logs"])
            for group in request.resource_logs
            for scope in group.scope_logs
            for record in scope.log_records
        ]

    def latest_metrics(self):
        last = self.received["metrics"][-1:]
        groups = [group for request in last for group in request.resource_metrics]
        return {
            m.name: m for group in groups for scope in group.scope_metrics for m in scope.metrics
        }

    def newest_by_instance(self, name):
        """The sum of a counter's or a gauge's points, in each process's last export."""
        groups = [g for request in list(self.received["metrics"]) for g in request.resource_metrics]
        return {
            plain(group.resource.attributes)["service.instance.id"]: sum(
                point.as_int + point.as_double
                for metric in group.scope_metrics[0].metrics
                if metric.name == name
                for point in (*metric.sum.data_points, *metric.gauge.data_points)
            )
            for group in groups
        }

    def _accept(self, signal, body, headers):
        self.attempts.append(mode := self.mode)
        if mode == "hang":
            wait_until(lambda: self.mode != "hang", timeout=120)
        if mode != "accept":
            return False
        self.headers = {name.lower(): value for name, value in headers}
        self.received[signal].append(SERVICES[signal][1].FromString(body))
        return True

    def _serve_http(self):
        accept = self._accept

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                body = gzip.decompress(body) if self.headers["content-encoding"] == "gzip" else body
                accepted = accept(self.path.rpartition("/")[2], body, self.headers.items())
                self.send_response(200 if accepted else 503)
                self.send_header("content-length", "0")
                self.end_headers()

            def log_message(self, *args):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        server.handle_error = lambda *args: None  # a client that gave up on a hang
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        return lambda: (server.shutdown(), server.server_close())

    def _serve_grpc(self):
        server = grpc.server(concurrent.futures.ThreadPoolExecutor(32))
        for signal, (service, _) in SERVICES.items():

            def export(body, context, signal=signal):
                if not self._accept(signal, body, context.invocation_metadata()):
                    context.abort(grpc.StatusCode.UNAVAILABLE, "unavailable")
                return b""

            methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
            name = f"opentelemetry.proto.collector.{service}"
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, methods)])
        server.add_insecure_port(f"127.0.0.1:{self.port}")
        server.start()
        return lambda: server.stop(0).wait()
