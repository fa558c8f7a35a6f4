"""How the senders' models are judged and combined, given what is remembered of them."""
