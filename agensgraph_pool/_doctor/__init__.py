"""What the command line checks: a plan of pools against a server's limits, and the guards."""
