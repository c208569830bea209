"""How a clone of a disk image gets an identity of its own and joins the fleet."""
