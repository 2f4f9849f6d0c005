"""A service with all four kinds of call."""

import subprocess
import sys

PROTO = """
syntax = "proto3";
package words;
import "google/protobuf/duration.proto";

message Word { string text = 1; google.protobuf.Duration unused = 2; }
service Words {
  rpc One(Word) returns (Word);
  rpc Split(Word) returns (stream Word);
  rpc Join(stream Word) returns (Word);
  rpc Echo(stream Word) returns (stream Word);
  rpc Missing(Word) returns (Word);
}
"""
SERVICER = "words_pb2_grpc.add_WordsServicer_to_server"


def generate(folder, python=sys.executable):
    (folder / "words.proto").write_text(PROTO)
    flags = ["-I.", "--python_out=.", "--grpc_python_out=.", "words.proto"]
    subprocess.run([python, "-m", "grpc_tools.protoc", *flags], cwd=folder, check=True)
