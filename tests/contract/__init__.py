"""The request contract, as one set of scenarios that runs on every adapter."""
