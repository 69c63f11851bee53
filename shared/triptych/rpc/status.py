"""Request errors as gRPC statuses, and back."""

from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from triptych.core import errors

_CODES: dict[type[errors.RequestError], grpc.StatusCode] = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    errors.Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.TooLarge: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    errors.ReplicaLost: grpc.StatusCode.ABORTED,
    errors.DeadlineExceeded: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.InternalError: grpc.StatusCode.INTERNAL,
}
_ERRORS = {code: kind for kind, code in _CODES.items() if kind is not errors.Overloaded}
"""A full queue is told from too large a message by its RetryInfo."""
_DETAILS_KEY = "grpc-status-details-bin"
_FAILED_WRITE = "Internal error from Core"
"""What grpc.aio says when the connection breaks during a write."""
_MAX_MESSAGE_BYTES = 1000
"""A status travels in headers, and a peer drops a call whose headers pass 8 KiB."""


def to_status(error: errors.RequestError) -> Any:
    message = error.message.encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    status = status_pb2.Status(code=_CODES[type(error)].value[0], message=message)
    if error.param:
        status.details.add().Pack(error_details_pb2.BadRequest(field_violations=[{"field": error.param}]))
    if isinstance(error, errors.Overloaded):
        status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": errors.RETRY_SECONDS}))
    return rpc_status.to_status(status)


def from_rpc_error(error: grpc.aio.AioRpcError, peer: str) -> errors.RequestError:
    """`peer` names the stage that was called, for the errors that gRPC itself raises."""
    kind = _ERRORS.get(error.code(), errors.InternalError)
    packed = (error.trailing_metadata() or grpc.aio.Metadata()).get(_DETAILS_KEY)
    if packed is None:
        gone = error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
        if gone or error.details() == _FAILED_WRITE:
            return errors.ReplicaLost(f"the {peer} has stopped, or is not reachable")
        return kind(f"the call to the {peer} failed: {error.details()}")
    status, violations = status_pb2.Status.FromString(packed), error_details_pb2.BadRequest()
    if any(detail.Is(error_details_pb2.RetryInfo.DESCRIPTOR) for detail in status.details):
        kind = errors.Overloaded
    if kind is errors.Unauthenticated:
        # The fault is not that of our own caller.
        return errors.Unavailable(f"the {peer} refused this service's key; give both the same --api-key")
    named = status.details and status.details[0].Unpack(violations)
    return kind(status.message, violations.field_violations[0].field if named else None)
