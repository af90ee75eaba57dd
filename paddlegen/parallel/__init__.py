"""How ranks are arranged and what they exchange. A single process is a mesh of one, in which nothing is exchanged."""
