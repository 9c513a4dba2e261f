"""The gRPC methods that register clients' shared memory, list it and unregister it."""

from typing import Any

from shoal.frontend.grpc.schemas import pb
from shoal.frontend.management import shared_memory
from shoal.frontend.scheduler_client.link import SchedulerLink


class SharedMemoryHandlers:
    """CUDA shared memory is not supported, so its methods act as if no region were registered."""

    def __init__(self, link: SchedulerLink) -> None:
        self._link = link

    async def SystemSharedMemoryStatus(self, request: Any) -> Any:
        response = pb.SystemSharedMemoryStatusResponse()
        for region in shared_memory.status(self._link, request.name):
            entry = response.regions[region.name]
            entry.name, entry.key = region.name, region.key
            entry.offset, entry.byte_size = region.offset, region.size_bytes
        return response

    async def SystemSharedMemoryRegister(self, request: Any) -> Any:
        name, key = request.name, request.key
        await shared_memory.register(self._link, name, key, request.offset, request.byte_size)
        return pb.SystemSharedMemoryRegisterResponse()

    async def SystemSharedMemoryUnregister(self, request: Any) -> Any:
        await shared_memory.unregister(self._link, request.name)
        return pb.SystemSharedMemoryUnregisterResponse()

    async def CudaSharedMemoryStatus(self, request: Any) -> Any:
        shared_memory.check_cuda_status(request.name)
        return pb.CudaSharedMemoryStatusResponse()

    async def CudaSharedMemoryRegister(self, request: Any) -> Any:
        shared_memory.refuse_cuda(request.name)

    async def CudaSharedMemoryUnregister(self, request: Any) -> Any:
        return pb.CudaSharedMemoryUnregisterResponse()
