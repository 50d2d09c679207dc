"""The router: it launches a shard, takes HTTP in and sends gRPC out. It never imports torch."""
