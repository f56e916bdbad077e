"""One server session, with no I/O: exchanges are generators that yield when they would wait."""
