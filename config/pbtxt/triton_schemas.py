"""Triton's two protobuf schemas, read from the installed tritonclient.

Importing its generated modules would run `tritonclient/grpc/__init__.py`, which needs grpcio and
loads NumPy. Each of those modules holds its whole schema as one bytes literal, so this takes the
literal from the source and runs none of it.

The schemas go into protobuf's default pool, as the generated modules' do. The pool accepts the same
file twice, so a process may also import `tritonclient.grpc`, before or after, and then both have
the same message classes.
"""

import ast
from functools import cache
from pathlib import Path

import tritonclient
from google.protobuf import descriptor_pool
from google.protobuf.descriptor import FileDescriptor


@cache
def model_config_schema() -> FileDescriptor:
    return _load("model_config_pb2.py")


@cache
def service_schema() -> FileDescriptor:
    model_config_schema()  # The service's schema imports it.
    return _load("service_pb2.py")


def _load(file_name: str) -> FileDescriptor:
    path = Path(tritonclient.__file__).with_name("grpc") / file_name
    for statement in ast.parse(path.read_bytes()).body:
        match statement:
            case ast.Assign([ast.Name("DESCRIPTOR")], ast.Call(args=[ast.Constant(bytes(schema))])):
                file: FileDescriptor = descriptor_pool.Default().AddSerializedFile(schema)
                return file
    raise ImportError(f"{path} holds no protobuf schema; install another release of tritonclient")
