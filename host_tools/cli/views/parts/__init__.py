"""The tables and phrases from which the commands' views are put together."""
