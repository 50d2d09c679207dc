"""The gRPC server. Protobuf messages go no deeper than this package."""
