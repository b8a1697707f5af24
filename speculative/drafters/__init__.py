"""Ways to guess the next tokens. Each meets `decoding.protocols.Drafter`."""
