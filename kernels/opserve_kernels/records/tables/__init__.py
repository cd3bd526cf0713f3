"""Tables to records and back. Both ways go through the `Column` that a scan gives."""
