"""From the files that users have to the tokens that a script trains on."""
