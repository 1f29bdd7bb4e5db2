"""A fleet's traffic history: counted by the routers, imported or polled."""
