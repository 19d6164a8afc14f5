"""All that talks to other ranks: the link, the agreement's channel and the transports."""
