"""Has another model check each input."""

import asyncio

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    async def execute(self, requests):
        calls = [
            pb_utils.InferenceRequest(
                model_name="batched", inputs=request.inputs(), requested_output_names=["checks"]
            )
            for request in requests
        ]
        return await asyncio.gather(*(call.async_exec() for call in calls))
