"""Builds a TensorRT engine from the ONNX graph on standard input.

Usage: python -m trapd.vision.runtimes.engine_builder SHAPE_PROFILE_JSON OUTPUT_PATH
"""

import json
import sys
from pathlib import Path

import tensorrt

# A Jetson's GPU shares its memory with the rest of the system.
WORKSPACE_BYTES = 1 << 30


def main(shape_profile_json: str, output_path: str) -> None:
    logger = tensorrt.Logger(tensorrt.Logger.ERROR)
    builder = tensorrt.Builder(logger)
    # In a strongly typed network, the graph sets each layer's precision, in TensorRT 10 as in 11.
    network = builder.create_network(1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = tensorrt.OnnxParser(network, logger)
    graph_bytes = sys.stdin.buffer.read()
    if not parser.parse(graph_bytes):
        sys.exit(parser.get_error(0).desc())
    profile = builder.create_optimization_profile()
    profile.set_shape(network.get_input(0).name, *map(tuple, json.loads(shape_profile_json)))
    config = builder.create_builder_config()
    config.set_memory_pool_limit(tensorrt.MemoryPoolType.WORKSPACE, WORKSPACE_BYTES)
    config.add_optimization_profile(profile)
    serialized_engine = builder.build_serialized_network(network, config)
    if serialized_engine is None:
        sys.exit(1)
    Path(output_path).write_bytes(serialized_engine)


if __name__ == "__main__":
    main(*sys.argv[1:])
