"""From a graph and the types of its inputs to a program. `plan.py` lists the passes."""
