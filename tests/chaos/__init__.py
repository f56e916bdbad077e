"""Mixed work through faults on real servers, followed by a proof that the pools' promises held."""
