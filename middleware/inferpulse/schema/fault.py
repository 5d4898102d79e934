"""Whose fault a failure is, from however a server spells it. Only the node's own touch health.

An error's message is never searched: it may quote the request, so a client could write it.
"""

import re
from collections.abc import Iterator

from inferpulse.schema.codes import Reason
from inferpulse.schema.kinds.request import Fault

_CODE_KEYS = (
    *("code", "status", "status_code", "statusCode", "http_status", "http_status_code"),
    *("error_code", "errorCode", "type", "error_type", "errorType", "err_type", "name", "kind"),
)
# These hold further details, or a text that may be no more than a name.
_DETAIL_KEYS = ("error", "detail", "innererror", "metadata")
_MAX_DEPTH = 3
_MAX_NAME_LENGTH = 64
_MAX_CAUSES = 8

# The rest of 4xx is the caller's, and the rest of 5xx the node's.
_STATUSES: dict[int, Fault] = {
    424: "unknown",  # TGI's status for a failed generation
    429: "overload",
    501: "caller",  # a route or a feature that the model lacks
    503: "overload",
    505: "caller",
    529: "overload",
}
_STATUS_TEXT = re.compile(r"\s*(?:http[ _-]?)?([45]\d\d)(?:\b[a-z :-]*)", re.IGNORECASE | re.ASCII)
_NOT_A_LETTER = re.compile(r"[^a-z]|error$|exception$")
# Against a name in lower case, with only its letters and no closing "error".
_NAMES: dict[Fault, re.Pattern[str]] = {
    "overload": re.compile(
        r".*(overload|ratelimit|toomany(request|connection)|throttl|queue(overflow|full)).*"
        r"|(service)?unavailable|resourceexhausted|(server)?busy|slowdown|.*capacity(exceeded)?"
        r"|kvpressure|draining|draintimeout"
    ),
    "caller": re.compile(
        r"invalid(?!state|response).*|.*(badrequest|invalidrequest|unprocessable).*"
        r"|(vllm|request|input)?validation(failed)?|(vllm)?client|(vllm|model|imagefile)?notfound"
        r"|unauthori[sz]ed|unauthenticated|authentication|forbidden|permission(denied)?"
        r"|billing|insufficientquota|conflict|.*(precondition|policy|contentfilter).*"
        r"|.*too(large|long|small)|context(length|window)exceeded|exceedcontextsize|outofrange"
        r"|unsupported.*|notsupported|notimplemented|unimplemented|missing.*|template|tool"
        r"|tooluse.*|imageparse|emptyimagefile|failedtodownloadimage"
    ),
    "node": re.compile(
        r"(internal)?server|internal(service|failure)?|api|(incomplete)?generation|engine(dead)?"
        r"|(cuda)?outofmemory|badgateway|(gateway)?timeout|dataloss|upstream(broke|unreachable)"
    ),
}
# An exception is the node's, unless its class exists only to refuse a request.
_REFUSING_CLASSES: dict[str, Fault] = {
    "RequestValidationError": "caller",
    "VLLMClientError": "caller",
    "VLLMNotFoundError": "caller",
    "VLLMUnprocessableEntityError": "caller",
    "VLLMValidationError": "caller",
}
# The classes with which an app chooses its own status.
_STATUS_ATTRIBUTES = {"HTTPException": "status_code", "GracefulHTTPError": "http_status"}
_CERTAIN_REASONS = ("engine_dead", "out_of_memory", "worker_died")
# These say that the request failed, but not why. A caller can ask for an abort.
_SILENT_REASONS = ("error_frame", "engine_abort")


def classify_error(error: object) -> tuple[Fault, int | None]:
    """The fault that an error in a response states, and the HTTP status that it gives itself."""
    faults: set[Fault | None] = set()
    first_status = None
    for spelling in _spellings(error, _MAX_DEPTH):
        if (status := _as_status(spelling)) is not None:
            first_status = first_status or status
            faults.add(_classify_status(status))
        elif isinstance(spelling, str):
            name = _NOT_A_LETTER.sub("", spelling.lower())
            faults.update(fault for fault, names in _NAMES.items() if names.fullmatch(name))
    return _most_specific(faults) or "unknown", first_status


def classify_exception(error: BaseException) -> Fault | None:
    """`None` unless it is how the app answers. One that is raised after the headers have gone
    cannot become a 4xx, and Starlette then makes it the cause of a `RuntimeError`."""
    link: BaseException | None = error
    for _ in range(_MAX_CAUSES):
        if link is None:
            break
        for base in type(link).__mro__:
            if base.__name__ in _REFUSING_CLASSES:
                return _REFUSING_CLASSES[base.__name__]
            if attribute := _STATUS_ATTRIBUTES.get(base.__name__):
                return _classify_status(_as_status(getattr(link, attribute, None)) or 0)
        if isinstance(link, BaseExceptionGroup) and len(link.exceptions) == 1:
            link = link.exceptions[0]
        else:
            link = link.__cause__ if type(link) is RuntimeError else None
    return None


def classify_failure(
    reason: Reason | None, status: int | None, stated: Fault | None, error_type: str | None
) -> Fault:
    """`stated` is what the response's own error or the app's exception said, if there was one."""
    if reason in _CERTAIN_REASONS:
        return "node"
    by_class = _REFUSING_CLASSES.get(error_type or "")
    if fault := _most_specific({_classify_status(status or 0), stated, by_class}):
        return fault
    if reason in ("exception", "engine_error"):
        return "node"
    return "unknown" if stated or reason in _SILENT_REASONS else "node"


def _most_specific(faults: set[Fault | None]) -> Fault | None:
    """Servers wrap a refusal in a general 500 or `server_error`, but not the other way round."""
    return next((fault for fault in _NAMES if fault in faults), None)


def _classify_status(status: int) -> Fault | None:
    if not 400 <= status < 600:
        return None
    return _STATUSES.get(status, "caller" if status < 500 else "node")


def _as_status(value: object) -> int | None:
    if isinstance(value, str):
        return int(found[1]) if (found := _STATUS_TEXT.fullmatch(value)) else None
    return int(value) if isinstance(value, int | float) and 400 <= value < 600 else None


def _spellings(error: object, depth: int) -> Iterator[object]:
    if isinstance(error, dict):
        if depth:
            for key in _DETAIL_KEYS:
                yield from _spellings(error.get(key), depth - 1)
            for key in _CODE_KEYS:
                yield from _spellings(error.get(key), 0)
    elif isinstance(error, int | float) or (
        isinstance(error, str) and len(error) <= _MAX_NAME_LENGTH
    ):
        yield error
