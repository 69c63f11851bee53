"""Converts a `RequestError` to a gRPC status on the server, and back on the client."""

from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from triptych.core import errors

_CODE_BY_ERROR: dict[type[errors.RequestError], grpc.StatusCode] = {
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
_ERROR_BY_CODE = {code: error for error, code in _CODE_BY_ERROR.items() if error is not errors.Overloaded}
"""The inverse of `_CODE_BY_ERROR`. `Overloaded` has the code of `TooLarge`, and is known by its RetryInfo."""
_DETAILS_KEY = "grpc-status-details-bin"
_FAILED_WRITE_DETAILS = "Internal error from Core"
"""The details of the error that grpc.aio raises when the connection breaks during a write."""
_MAX_MESSAGE_BYTES = 1000
"""The length to which a message is cut. A status travels in headers, and gRPC drops those over 8 KiB."""


def code_name(error: errors.RequestError) -> str:
    return str(_CODE_BY_ERROR[type(error)].name)


def to_status(error: errors.RequestError) -> Any:
    """Returns the `grpc.Status` for an error, with the field at fault and any retry delay as details."""
    truncated = error.message.encode(errors="replace")[:_MAX_MESSAGE_BYTES]
    code_number, _ = _CODE_BY_ERROR[type(error)].value
    status = status_pb2.Status(code=code_number, message=truncated.decode(errors="ignore"))
    if error.param:
        status.details.add().Pack(error_details_pb2.BadRequest(field_violations=[{"field": error.param}]))
    if isinstance(error, errors.Overloaded):
        status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": errors.RETRY_SECONDS}))
    return rpc_status.to_status(status)


def from_rpc_error(error: grpc.aio.AioRpcError, peer: str) -> errors.RequestError:
    """Returns the `RequestError` for a failed call. `peer` names the service that was called."""
    error_type = _ERROR_BY_CODE.get(error.code(), errors.InternalError)
    trailing_metadata = error.trailing_metadata() or grpc.aio.Metadata()
    serialized_status = trailing_metadata.get(_DETAILS_KEY)
    if serialized_status is None:
        # `to_status` always sends details, so gRPC itself raised this error.
        is_disconnected = error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
        if is_disconnected or error.details() == _FAILED_WRITE_DETAILS:
            return errors.ReplicaLost(f"the {peer} has stopped, or is not reachable")
        return error_type(f"the call to the {peer} failed: {error.details()}")

    status = status_pb2.Status.FromString(serialized_status)
    if any(detail.Is(error_details_pb2.RetryInfo.DESCRIPTOR) for detail in status.details):
        error_type = errors.Overloaded
    if error_type is errors.Unauthenticated:
        # It is this service's key that is wrong, not that of its own client.
        return errors.Unavailable(f"the {peer} refused this service's key; give both the same --api-key")
    param = None
    bad_request = error_details_pb2.BadRequest()
    if status.details and status.details[0].Unpack(bad_request):
        param = bad_request.field_violations[0].field
    return error_type(status.message, param)
