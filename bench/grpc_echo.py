"""The least that a grpcio server can do for ModelInfer: parse a request, and send its tensor back.

It shares no code with Shoal, and runs grpcio as a frontend does: `grpc.aio` on uvloop.
"""

import argparse
import os

import grpc
import uvloop
from tritonclient.grpc import service_pb2, service_pb2_grpc

from bench.server import HOST

LISTENERS = 8  # As in a frontend, where several on one port proved cheaper than one.


class Echo(service_pb2_grpc.GRPCInferenceServiceServicer):
    async def ModelReady(
        self, request: service_pb2.ModelReadyRequest, context: grpc.aio.ServicerContext
    ) -> service_pb2.ModelReadyResponse:
        return service_pb2.ModelReadyResponse(ready=True)

    async def ModelInfer(
        self, request: service_pb2.ModelInferRequest, context: grpc.aio.ServicerContext
    ) -> service_pb2.ModelInferResponse:
        tensor = request.inputs[0]
        reply = service_pb2.ModelInferResponse(
            model_name=request.model_name, model_version="1", id=request.id
        )
        reply.outputs.add(name="y", datatype=tensor.datatype, shape=tensor.shape)
        reply.raw_output_contents.append(request.raw_input_contents[0])
        return reply


async def serve(port: int) -> None:
    options = [("grpc.enable_channelz", 0), ("grpc.so_reuseport", 1)]
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # For gRPC's threads alone.
    servers = [grpc.aio.server(options=options) for _ in range(LISTENERS)]
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    for server in servers:
        service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Echo(), server)
        server.add_insecure_port(f"{HOST}:{port}")
        await server.start()
    await servers[0].wait_for_termination()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.grpc_echo", description=__doc__)
    parser.add_argument("port", type=int)
    uvloop.run(serve(parser.parse_args().port))
