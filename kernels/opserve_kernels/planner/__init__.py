"""From ops to a plan: a draft of steps, the passes that improve it, and the program that runs."""
