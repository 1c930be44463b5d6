"""The paper's eight networks. They need only torch."""
