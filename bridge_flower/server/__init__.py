"""How a server screens its clients' replies, in a simulation and in `Screened` alike.

`screening` makes one vector of the clients' vectors, and `models` does so for named arrays.
`message_api` and `older_api` then run a strategy on what it may see of the replies. A simulation
of a built-in model needs only `screening`, which does not load Flower.
"""
