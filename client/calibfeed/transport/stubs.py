"""The generated stub, with a Fetch, an Upload and puts whose data protobuf does not copy."""

from typing import Any

from calibfeed.contract.wire.framing import Received, serialized_upload
from calibfeed.v1 import dataset_pb2, fetch_pb2, live_pb2, service_pb2, service_pb2_grpc

_SERVICE = service_pb2.DESCRIPTOR.services_by_name["CalibfeedService"].full_name


def stub_on(channel: Any) -> Any:
    stub = service_pb2_grpc.CalibfeedServiceStub(channel)  # type: ignore[no-untyped-call]
    stub.Fetch = channel.unary_stream(
        f"/{_SERVICE}/Fetch", fetch_pb2.FetchRequest.SerializeToString, Received.parse
    )
    stub.Upload = channel.stream_unary(
        f"/{_SERVICE}/Upload", serialized_upload, dataset_pb2.UploadResponse.FromString
    )
    stub.Put = channel.stream_unary(f"/{_SERVICE}/Put", None, live_pb2.PutResponse.FromString)
    stub.PutAtOnce = channel.unary_unary(
        f"/{_SERVICE}/PutAtOnce", None, live_pb2.PutAtOnceResponse.FromString
    )
    stub.PutEach = channel.stream_stream(
        f"/{_SERVICE}/PutEach", None, live_pb2.PutEachResponse.FromString
    )
    return stub
