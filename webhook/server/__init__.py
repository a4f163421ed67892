"""`muster serve`: the HTTPS application and the processes that run it."""
