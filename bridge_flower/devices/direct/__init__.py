"""The direct overlay: hosts fetch each other's packets over gRPC, with no server."""
