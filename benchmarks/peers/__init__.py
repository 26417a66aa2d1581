"""What optimus_fx is compared with. Each peer is tuned as an expert would tune it."""
