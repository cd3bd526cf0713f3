"""From a connection to a reply: limits, bodies, errors and their documentation."""
