"""How the members of a communicator find each other, and the links that their data takes."""
